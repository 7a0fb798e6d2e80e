// The weights of the CPU's GEMM: kStripRows rows, one extent of columns after another, each in a
// form whose At(row, position) is a vector of GemmOperand for a few instructions.

#if defined(QUANTD_CPU_STRIP_READER_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_STRIP_READER_TOGGLE
#undef QUANTD_CPU_STRIP_READER_TOGGLE
#else
#define QUANTD_CPU_STRIP_READER_TOGGLE
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>

#include "hwy/cache_control.h"
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// Extents are powers of two, but for the last. A panel must leave room in the first-level cache.
constexpr int64_t kPanelColumns = 512;
constexpr int64_t kMostExtentColumns = 4096;
constexpr int64_t kMostExpandedColumns = 1024;
constexpr int kMostExtentGroups = 32;

// Weights from `position` on, that meet consecutive columns of x.
struct Run {
  int64_t first_column;
  int64_t position;
  int64_t count;  // A multiple of kMaxLanes.
};

struct Extent {
  std::array<Run, kPanelColumns / kMaxLanes> runs;
  int run_count = 0;
  int64_t columns = 0;

  void Append(const Run& run) {
    runs[run_count++] = run;
    columns += run.count;
  }
  std::span<Run> Runs() { return std::span(runs).first(run_count); }
  std::span<const Run> Runs() const { return std::span(runs).first(run_count); }
};

struct Panel {
  // The spare cache line spreads the rows over the cache's sets.
  alignas(64) float rows[kStripRows][kPanelColumns + kMaxLanes];

  HWY_INLINE Vec At(int r, int64_t position) const {
    return hn::Load(Floats(), &rows[r][position]);
  }
  void FetchAhead(int /*r*/, int64_t /*position*/) const {}
};

// Stored codes of kBits each.
template <int kBits>
struct Codes {
  std::array<const uint8_t*, kStripRows> rows;
  // Rows are too short for the hardware to see what comes next. So reading a position fetches the
  // codes that the next strip will need, from this address plus `ahead_pace` for each position.
  uintptr_t ahead;
  int64_t ahead_pace;

  HWY_INLINE void FetchAhead(int r, int64_t position) const {
    if (r != 0) return;
    for (int line = 0; line < CeilDiv(kLanes * kBits, 64); ++line) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end of the codes.
      hwy::Prefetch(reinterpret_cast<const uint8_t*>(ahead + position * ahead_pace + 64 * line));
    }
  }
};

template <DType kType>
struct WideCodes : Codes<8 * SizeOf(kType)> {
  HWY_INLINE Vec At(int r, int64_t position) const {
    return LoadWidened<kType>(this->rows[r] + position * SizeOf(kType));
  }
};

// The codes of w8a16 with scales of kType, or with kE4m3 those of fp8.
template <DType kType>
struct ScaledBytes : Codes<8> {
  int group_shift;
  float scales[kStripRows][kMostExtentGroups];
  float zeros[kStripRows][kMostExtentGroups];

  HWY_INLINE Vec At(int r, int64_t position) const {
    const int64_t group = position >> group_shift;
    return ScaleBytes<kType>(rows[r] + position, hn::Set(Floats(), scales[r][group]),
                             hn::Set(Floats(), zeros[r][group]));
  }
};

// A vector of 4-bit codes is one broadcast and one shift. With 16 lanes that interleaves two words.
constexpr int NibbleInput(int column) {
  return kLanes == 16 ? column % 2 * 8 + column / 2 : column;
}

template <bool kActOrder>
struct Nibbles : Codes<4> {
  const float* tables;
  int64_t row_floats;  // Of `tables`, under act-order.
  int group_shift;
  const int32_t* table_offsets;

  HWY_INLINE Vec At(int r, int64_t position) const {
    using Word = std::conditional_t<kLanes == 16, uint64_t, uint32_t>;
    constexpr uint64_t kWordCodes = 2 * sizeof(Word);
    const auto at = static_cast<uint64_t>(position);
    Word word = 0;
    std::memcpy(&word, rows[r] + at / kWordCodes * sizeof word, sizeof word);
    if constexpr (kLanes < kWordCodes) word >>= at % kWordCodes * 4;
    const auto lanes = hn::Iota(Words(), 0);
    const auto shifts = hn::ShiftLeft<2>(kLanes == 16 ? hn::ShiftRight<1>(lanes) : lanes);
    const auto words = hn::BitCast(Words(), hn::Set(hn::Repartition<Word, Floats>(), word));
    const auto codes = hn::BitCast(Ints(), hn::Shr(words, shifts));
    if constexpr (kActOrder) {
      const auto indices = hn::OrAnd(hn::LoadU(Ints(), table_offsets + position), codes,
                                     hn::Set(Ints(), kTableSize - 1));
      return hn::GatherIndex(Floats(), tables + r * row_floats, indices);
    }
    return LookUpLanes(Floats(), tables + ((at >> group_shift) * kStripRows + r) * kTableSize,
                       codes);
  }
};

// Writes the operands of all codes, in `count` groups of a row from its `first`, `pitch` apart.
template <Preset kPreset, DType kType>
void BuildOperandTables(const QuantizedView& w, int64_t first, int64_t count, int64_t pitch,
                        float* HWY_RESTRICT tables) {
  const Floats d;
  constexpr bool kE2m1 = CodeTypeOf(kPreset) == CodeType::kE2m1;
  HWY_ALIGN float levels[kTableSize];
  for (int code = 0; code < kTableSize; ++code) {
    levels[code] = kE2m1 ? DecodeE2m1(code) : static_cast<float>(code - kInt4Zero);
  }
  const bool has_second = !w.scheme.symmetric;
  for (int64_t start = first; start < first + count; start += kLanes) {
    const int64_t groups = std::min(kLanes, first + count - start);
    HWY_ALIGN float scales[kLanes];
    HWY_ALIGN float seconds[kLanes];  // What is added to a level before it is scaled, or after.
    const auto* stored = static_cast<const std::byte*>(w.scales);
    hn::Store(stored == nullptr ? hn::Set(d, 16)
                                : LoadWidened<kType>(stored + start * SizeOf(kType), groups),
              d, scales);
    if constexpr (kPreset == Preset::kMxfp4) {  // As DecodeE8m0.
      const auto bits = hn::ShiftLeft<23>(hn::ConvertTo(Ints(), hn::Load(d, scales)));
      hn::Store(hn::BitCast(d, hn::Max(bits, hn::Set(Ints(), 1 << 22))), d, scales);
    }
    Vec second = hn::Zero(d);
    if (has_second) {
      second =
          kPreset == Preset::kW4a16
              ? hn::Sub(hn::Set(d, kInt4Zero), LoadWidened<DType::kUInt8>(w.zeros + start, groups))
              : LoadWidened<DType::kFloat16>(w.offsets + start, groups);
    }
    hn::Store(second, d, seconds);
    for (int64_t group = 0; group < groups; ++group, tables += pitch) {
      for (int64_t code = 0; code < kTableSize; code += kLanes) {
        Vec operands = hn::Load(d, levels + code);
        if (kPreset == Preset::kW4a16 && has_second)
          operands = hn::Add(operands, hn::Set(d, seconds[group]));
        operands = hn::Mul(operands, hn::Set(d, scales[group]));
        if constexpr (kPreset == Preset::kW4a8) {
          operands = hn::Clamp(hn::Round(operands), hn::Set(d, -128), hn::Set(d, 127));
        } else if constexpr (!kE2m1) {
          operands = RoundLanes<kType>(operands);
        }
        if constexpr (kPreset == Preset::kW4afp8) {
          if (has_second)
            operands = RoundLanes<kType>(hn::Add(operands, hn::Set(d, seconds[group])));
          operands = RoundLanes<DType::kE4m3>(operands);
        }
        hn::StoreU(operands, d, tables + code);
      }
    }
  }
}

inline auto OperandTableBuilder(const QuantizedView& w) {
  using enum DType;
  using enum Preset;
  if (w.scheme.preset == kW4a8) return BuildOperandTables<kW4a8, kFloat16>;
  if (w.scheme.preset == kW4afp8) return BuildOperandTables<kW4afp8, kFloat16>;
  if (w.scheme.preset == kMxfp4) return BuildOperandTables<kMxfp4, kUInt8>;
  if (w.float_type == kE4m3) return BuildOperandTables<kNvfp4, kE4m3>;
  if (w.float_type == kFloat16) return BuildOperandTables<kW4a16, kFloat16>;
  if (w.float_type == kBFloat16) return BuildOperandTables<kW4a16, kBFloat16>;
  return BuildOperandTables<kW4a16, kFloat32>;
}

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
        extent_columns_(band.rows > kTileRows                       ? kPanelColumns
                        : w.scheme.sparsity == Sparsity::kTwoOfFour ? kMostExpandedColumns
                                                                    : kMostExtentColumns) {
    // The last strip repeats the last row.
    for (int r = 0; r < kStripRows; ++r) rows_[r] = std::min(first_n + r, w.n - 1);
  }

  template <typename Sums>
  void Read(Sums& sums) {
    if (CodeBits(w_.scheme.preset) == 4) {
      w_.g_idx != nullptr ? ReadNibbles<true>(sums) : ReadNibbles<false>(sums);
    } else if (w_.scheme.preset == Preset::kW8a8) {
      ReadWideCodes<DType::kInt8>(sums);
    } else if (w_.scheme.preset == Preset::kFp8) {
      ReadScaledBytes<DType::kE4m3>(sums);
    } else if (w_.scheme.preset == Preset::kW8a16) {
      w_.float_type == DType::kFloat16    ? ReadScaledBytes<DType::kFloat16>(sums)
      : w_.float_type == DType::kBFloat16 ? ReadScaledBytes<DType::kBFloat16>(sums)
                                          : ReadScaledBytes<DType::kFloat32>(sums);
    } else if (w_.float_type == DType::kFloat16) {
      ReadWideCodes<DType::kFloat16>(sums);
    } else {
      ReadWideCodes<DType::kBFloat16>(sums);
    }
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

  template <bool kActOrder, typename Sums>
  void ReadNibbles(Sums& sums) {
    const auto build = OperandTableBuilder(w_);
    const int64_t groups = GroupCount(w_.scheme, w_.k);
    const int shift =
        groups == 1 ? 62 : std::countr_zero(static_cast<unsigned>(w_.scheme.group_size));
    alignas(64) float tables[kMostExtentGroups * kStripRows * kTableSize];
    Nibbles<kActOrder> nibbles{
        {}, kActOrder ? act_order_tables_ : tables, groups * kTableSize, shift};
    if constexpr (kActOrder) {
      for (int r = 0; r < kStripRows; ++r) {
        build(w_, rows_[r] * groups, groups, kTableSize,
              act_order_tables_ + r * groups * kTableSize);
      }
    } else if (groups > 1) {
      extent_columns_ = std::min(extent_columns_, int64_t{kMostExtentGroups} << shift);
    }
    for (int64_t first = 0; first < whole_columns_; first += extent_columns_) {
      const Extent extent = Place<4>(first, nibbles);
      if constexpr (kActOrder) {
        nibbles.table_offsets = band_.table_offsets + first;
      } else if (groups > 1 || first == 0) {
        for (int r = 0; r < kStripRows; ++r) {
          build(w_, rows_[r] * groups + (first >> shift), ((extent.columns - 1) >> shift) + 1,
                kStripRows * kTableSize, tables + r * kTableSize);
        }
      }
      sums.Add(nibbles, extent);
    }
  }

  template <DType kType, typename Sums>
  void ReadScaledBytes(Sums& sums) {
    if (w_.g_idx != nullptr) return ReadBytesInActOrder<kType>(sums);
    const bool grouped = w_.scheme.grouped();
    const int64_t groups = GroupCount(w_.scheme, w_.k);
    ScaledBytes<kType> bytes;
    const int shift = bytes.group_shift =
        grouped ? std::countr_zero(static_cast<unsigned>(w_.scheme.group_size)) : 62;
    if (grouped) extent_columns_ = std::min(extent_columns_, int64_t{kMostExtentGroups} << shift);
    for (int64_t first = 0; first < whole_columns_; first += extent_columns_) {
      const Extent extent = Place<8>(first, bytes);
      const int64_t count = ((extent.columns - 1) >> shift) + 1;
      for (int r = 0; r < kStripRows; ++r) {
        const int64_t index = (rows_[r] >> w_.scale_row_shift) * groups + (first >> shift);
        cpu::Widen(w_.float_type, w_.scales, index, count, bytes.scales[r]);
        if (HasChannelScales(w_.scheme)) bytes.scales[r][0] = 1;
        if (w_.zeros != nullptr) {
          std::copy_n(w_.zeros + index, count, bytes.zeros[r]);
        } else {
          std::fill_n(bytes.zeros[r], count, kUInt8Zero);
        }
      }
      sums.Add(bytes, extent);
    }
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
                    d, &panel.rows[r][i]);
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
        sums.Add(codes, Place<8 * SizeOf(kType)>(first, codes));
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
        panel.rows[r][i] = k < w_.k ? GemmOperandAt(w_, rows_[r], k) : 0;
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
