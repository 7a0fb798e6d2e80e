// Walks over the stored weights of kStripRows rows for the CPU's GEMM, an extent at a time.

#if defined(QUANTD_CPU_STRIP_READER_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_STRIP_READER_TOGGLE
#undef QUANTD_CPU_STRIP_READER_TOGGLE
#else
#define QUANTD_CPU_STRIP_READER_TOGGLE
#endif

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/cpu/strip_nibbles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// Spreads the kept codes of `quads` groups of four, an even number, to their places among codes
// that are `zero`.
template <int kBits>
void ExpandTwoOfFour(const uint8_t* HWY_RESTRICT kept, const uint8_t* HWY_RESTRICT positions,
                     int64_t quads, uint32_t zero, uint8_t* HWY_RESTRICT codes) {
  using Quad = hwy::UnsignedFromSize<kBits / 2>;
  using Pair = hwy::UnsignedFromSize<kBits / 4>;
  const hn::Repartition<Quad, Floats> d;
  constexpr int64_t kQuads = hn::MaxLanes(d);
  const auto zeros = static_cast<Quad>(zero * (kBits == 4 ? 0x1111 : 0x01010101));
  alignas(64) uint8_t places[kMostExpandedColumns / 4];
  for (int64_t i = 0; i < quads / 2; ++i) {
    places[2 * i] = positions[i] & 15;
    places[2 * i + 1] = positions[i] >> 4;
  }
  for (int64_t i = 0; i < quads; i += kQuads) {
    const auto load = [&]<typename T>(const T* values) HWY_ATTR {
      const hn::Rebind<T, decltype(d)> narrow;
      return hn::PromoteTo(d, i + kQuads <= quads ? hn::LoadU(narrow, values + i)
                                                  : hn::LoadN(narrow, values + i, quads - i));
    };
    const auto pairs =
        hn::Xor(load(reinterpret_cast<const Pair*>(kept)), hn::Set(d, static_cast<Pair>(zeros)));
    const auto both = load(&places[0]);
    constexpr int kShift = std::countr_zero(unsigned{kBits});
    const auto first = hn::Shl(hn::And(pairs, hn::Set(d, (1 << kBits) - 1)),
                               hn::ShiftLeft<kShift>(hn::And(both, hn::Set(d, 3))));
    const auto second =
        hn::Shl(hn::ShiftRight<kBits>(pairs), hn::ShiftLeft<kShift>(hn::ShiftRight<2>(both)));
    hn::Store(hn::Xor3(first, second, hn::Set(d, zeros)), d, reinterpret_cast<Quad*>(codes) + i);
  }
}

// Calls sums.Add(weights, extent) for all the stored columns of a strip, in order.
class StripReader {
 public:
  StripReader(const QuantizedView& w, int64_t first_n, const Band& band, float* act_order_tables)
      : w_(w),
        band_(band),
        act_order_tables_(act_order_tables),
        whole_columns_(w.k / kMaxLanes * kMaxLanes),
        extent_columns_(band.rows > kMostDecodingRows               ? kPanelColumns
                        : w.scheme.sparsity == Sparsity::kTwoOfFour ? kMostExpandedColumns
                                                                    : kMostExtentColumns) {
    // The last strip repeats the last row.
    for (int r = 0; r < kStripRows; ++r) rows_[r] = std::min(first_n + r, w.n - 1);
  }

  template <typename Sums>
  void Read(Sums& sums) {
    using enum DType;
    const DType type = w_.float_type;
    switch (w_.scheme.preset) {
      case Preset::kNvfp4:
      case Preset::kNvfp4a16:
      case Preset::kMxfp4:
      case Preset::kMxfp4afp8:
        ReadE2m1(sums);
        break;
      case Preset::kW4a8:
      case Preset::kW8a8:
        return ReadIntegers(sums);
      case Preset::kW4afp8:
        ReadInt4<Preset::kW4afp8, kFloat16>(sums);
        break;
      case Preset::kW4a16:
        type == kFloat16    ? ReadInt4<Preset::kW4a16, kFloat16>(sums)
        : type == kBFloat16 ? ReadInt4<Preset::kW4a16, kBFloat16>(sums)
                            : ReadInt4<Preset::kW4a16, kFloat32>(sums);
        break;
      case Preset::kFp8:
        ReadScaledBytes<kE4m3>(sums);
        break;
      case Preset::kW8a16:
        type == kFloat16    ? ReadScaledBytes<kFloat16>(sums)
        : type == kBFloat16 ? ReadScaledBytes<kBFloat16>(sums)
                            : ReadScaledBytes<kFloat32>(sums);
        break;
      case Preset::kW16a16:
        type == kFloat16 ? ReadWideCodes<kFloat16>(sums) : ReadWideCodes<kBFloat16>(sums);
        break;
    }
    if (whole_columns_ < w_.k) ReadRest(sums);
  }

  // Read, for the schemes whose operands are int8 values.
  template <typename Sums>
  void ReadIntegers(Sums& sums) {
    w_.scheme.preset == Preset::kW4a8 ? ReadInt4<Preset::kW4a8, DType::kFloat16>(sums)
                                      : ReadWideCodes<DType::kInt8>(sums);
    if (whole_columns_ < w_.k) ReadRest(sums);
  }

 private:
  // Points `codes` at the extent from column `first`.
  template <int kBits>
  Extent Place(int64_t first, Codes<kBits>& codes) {
    const bool sparse = w_.scheme.sparsity == Sparsity::kTwoOfFour;
    const int64_t stored_bits = sparse ? kBits / 2 : kBits;
    const int64_t row_bytes = CeilDiv(w_.k * stored_bits, 8);
    const auto* stored = static_cast<const uint8_t*>(w_.codes);
    const int64_t count = std::min(extent_columns_, whole_columns_ - first);
    for (int r = 0; r < kStripRows; ++r) {
      codes.rows[r] = stored + rows_[r] * row_bytes + first * stored_bits / 8;
      if (!sparse) continue;
      uint8_t* expanded = expanded_ + r * (kMostExpandedColumns * kBits / 8 + 64);
      ExpandTwoOfFour<kBits>(codes.rows[r],
                             w_.kept_positions + rows_[r] * CeilDiv(w_.k, 8) + first / 8, count / 4,
                             ZeroCode(w_.scheme.preset), expanded);
      codes.rows[r] = expanded;
    }
    codes.ahead_pace = kStripRows * stored_bits / 8;
    codes.ahead = reinterpret_cast<uintptr_t>(stored) + (rows_[0] + kStripRows) * row_bytes +
                  first * codes.ahead_pace;
    Extent extent;
    extent.Append({first, 0, count});
    return extent;
  }

  // Calls set_groups(r, first, count) for each row's groups before each extent is added.
  template <typename Weights, typename Sums, typename SetGroups>
  HWY_INLINE void ReadGroups(Weights& weights, Sums& sums, const SetGroups& set_groups) {
    const int64_t groups = GroupCount(w_.scheme, w_.k);
    const int shift = weights.group_shift =
        groups == 1 ? 62 : std::countr_zero(static_cast<unsigned>(w_.scheme.group_size));
    if (groups > 1)
      extent_columns_ = std::min(extent_columns_, int64_t{kMostExtentGroups} << shift);
    for (int64_t first = 0; first < whole_columns_; first += extent_columns_) {
      const Extent extent = Place(first, weights);
      for (int r = 0; r < kStripRows && (groups > 1 || first == 0); ++r) {
        set_groups(r, (rows_[r] >> w_.scale_row_shift) * groups + (first >> shift),
                   ((extent.columns - 1) >> shift) + 1);
      }
      sums.Add(weights, extent);
    }
  }

  template <Preset kPreset, DType kType, typename Sums>
  void ReadInt4(Sums& sums) {
    if (w_.g_idx != nullptr) return ReadInt4InActOrder<kPreset, kType>(sums);
    // A table that is quicker to read is slower to fill, which small groups do not repay.
    w_.scheme.grouped() && w_.scheme.group_size < 128
        ? ReadInt4Through<Table<DType::kFloat32>, kPreset, kType>(sums)
        : ReadInt4Through<FastestTable<kType>, kPreset, kType>(sums);
  }

  template <typename TableType, Preset kPreset, DType kType, typename Sums>
  HWY_NOINLINE void ReadInt4Through(Sums& sums) {
    Nibbles<TableType> nibbles;
    ReadGroups(nibbles, sums, [&](int r, int64_t first, int64_t count) HWY_ATTR {
      BuildOperandTables<kPreset, kType>(w_, first, count, kStripRows, &nibbles.tables[0][r]);
    });
  }

  template <Preset kPreset, DType kType, typename Sums>
  void ReadInt4InActOrder(Sums& sums) {
    const int64_t groups = GroupCount(w_.scheme, w_.k);
    auto* tables = reinterpret_cast<Table<DType::kFloat32>*>(act_order_tables_);
    for (int r = 0; r < kStripRows; ++r) {
      BuildOperandTables<kPreset, kType>(w_, rows_[r] * groups, groups, 1, tables + r * groups);
    }
    NibblesInActOrder nibbles{{}, act_order_tables_, groups * kTableSize};
    for (int64_t first = 0; first < whole_columns_; first += extent_columns_) {
      nibbles.table_offsets = band_.table_offsets + first;
      sums.Add(nibbles, Place(first, nibbles));
    }
  }

  template <typename Sums>
  HWY_NOINLINE void ReadE2m1(Sums& sums) {
    ScaledNibbles nibbles;
    ReadGroups(nibbles, sums, [&](int r, int64_t first, int64_t count) HWY_ATTR {
      nibbles.SetScales(w_, r, first, count);
    });
  }

  template <DType kType, typename Sums>
  void ReadScaledBytes(Sums& sums) {
    if (w_.g_idx != nullptr) return ReadBytesInActOrder<kType>(sums);
    ScaledBytes<kType> bytes;
    ReadGroups(bytes, sums, [&](int r, int64_t first, int64_t count) HWY_ATTR {
      cpu::Widen(w_.float_type, w_.scales, first, count, bytes.scales[r]);
      if (HasChannelScales(w_.scheme)) bytes.scales[r][0] = 1;
      if (w_.zeros != nullptr) {
        std::copy_n(w_.zeros + first, count, bytes.zeros[r]);
      } else {
        std::fill_n(bytes.zeros[r], count, kUInt8Zero);
      }
    });
  }

  // Each group's table holds its scale and its zero point.
  template <DType kType, typename Sums>
  HWY_NOINLINE void ReadBytesInActOrder(Sums& sums) {
    const Floats d;
    const int64_t groups = GroupCount(w_.scheme, w_.k);
    for (int64_t i = 0; i < kStripRows * groups; ++i) {
      const GroupParams params = ParamsOf(w_, rows_[i / groups], i % groups);
      act_order_tables_[i * kTableSize] = params.scale;
      act_order_tables_[i * kTableSize + 1] = params.zero;
    }
    Panel panel;
    for (int64_t first = 0; first < whole_columns_; first += kPanelColumns) {
      Extent extent;
      extent.Append({first, 0, std::min(kPanelColumns, whole_columns_ - first)});
      for (int r = 0; r < kStripRows; ++r) {
        const uint8_t* codes = static_cast<const uint8_t*>(w_.codes) + rows_[r] * w_.k + first;
        const float* tables = act_order_tables_ + r * groups * kTableSize;
        for (int64_t i = 0; i < extent.columns; i += kLanes) {
          const auto offsets = hn::LoadU(Ints(), band_.table_offsets + first + i);
          hn::Store(ScaleBytes<kType>(codes + i, hn::GatherIndex(d, tables, offsets),
                                      hn::GatherIndex(d, tables + 1, offsets)),
                    d, panel.Row(r) + i);
        }
      }
      sums.Add(panel, extent);
    }
  }

  template <DType kType, typename Sums>
  void ReadWideCodes(Sums& sums) {
    WideCodes<kType> codes;
    if (w_.scheme.sparsity != Sparsity::kBlock) {
      for (int64_t first = 0; first < whole_columns_; first += extent_columns_) {
        sums.Add(codes, Place(first, codes));
      }
      return;
    }
    // Blocks are at least as high as a strip, so its rows have the same ones.
    const int64_t side = w_.scheme.block_size;
    const int64_t* starts = w_.block_row_starts + rows_[0] / side;
    for (int64_t block = starts[0]; block < starts[1];) {
      for (int r = 0; r < kStripRows; ++r) {
        codes.rows[r] = static_cast<const uint8_t*>(w_.codes) +
                        (block * side + rows_[r] % side) * side * SizeOf(kType);
      }
      codes.ahead = reinterpret_cast<uintptr_t>(codes.rows[0]) + kStripRows * side * SizeOf(kType);
      codes.ahead_pace = SizeOf(kType);
      Extent extent;
      for (; block < starts[1] && extent.columns < kPanelColumns; ++block) {
        extent.Append({w_.block_columns[block] * side, extent.columns * side, side});
      }
      sums.Add(codes, extent);
    }
  }

  // The columns that do not fill a vector.
  template <typename Sums>
  HWY_NOINLINE void ReadRest(Sums& sums) {
    Panel panel;
    for (int r = 0; r < kStripRows; ++r) {
      for (int i = 0; i < kMaxLanes; ++i) {
        const int64_t k = whole_columns_ + (CodeBits(w_.scheme.preset) == 4 ? NibbleInput(i) : i);
        panel.Row(r)[i] = k < w_.k ? GemmOperandAt(w_, rows_[r], k) : 0;
      }
    }
    Extent extent;
    extent.Append({whole_columns_, 0, kMaxLanes});
    sums.Add(panel, extent);
  }

  const QuantizedView& w_;
  const Band& band_;
  float* act_order_tables_;
  int64_t whole_columns_;
  int64_t extent_columns_;
  std::array<int64_t, kStripRows> rows_;
  alignas(64) uint8_t expanded_[kStripRows * (2 * kMostExpandedColumns + 64)];
};

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
