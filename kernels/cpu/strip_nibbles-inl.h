// The forms of strip_weights-inl.h for 4-bit codes, which are looked up in tables.

#if defined(QUANTD_CPU_STRIP_NIBBLES_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_STRIP_NIBBLES_TOGGLE
#undef QUANTD_CPU_STRIP_NIBBLES_TOGGLE
#else
#define QUANTD_CPU_STRIP_NIBBLES_TOGGLE
#endif

#include <algorithm>
#include <cstring>

#include "kernels/cpu/strip_weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// The order that costs least to unpack. 16 lanes interleave two words; 8 lanes take the low halves
// of eight bytes, and then the high ones.
constexpr int NibbleInput(int column) {
  if (kLanes == 8) return column % 8 * 2 + column / 8;
  return kLanes == 16 ? column % 2 * 8 + column / 2 : column;
}

// Only the low four bits of each lane count.
HWY_INLINE hn::Vec<Ints> LoadNibbles(const uint8_t* row, uint64_t position, int part) {
  if constexpr (kLanes == 8) {
    const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Floats>(), row + position / 2);
    return hn::ShiftRightSame(hn::PromoteTo(Ints(), bytes), 4 * part);
  }
  using Word = std::conditional_t<kLanes == 16, uint64_t, uint32_t>;
  constexpr uint64_t kWordCodes = 2 * sizeof(Word);
  Word word = 0;
  std::memcpy(&word, row + position / kWordCodes * sizeof word, sizeof word);
  if constexpr (kLanes < kWordCodes) word >>= position % kWordCodes * 4;
  const auto lanes = hn::Iota(Words(), 0);
  const auto shifts = hn::ShiftLeft<2>(kLanes == 16 ? hn::ShiftRight<1>(lanes) : lanes);
  const auto words = hn::BitCast(Words(), hn::Set(hn::Repartition<Word, Floats>(), word));
  return hn::BitCast(Ints(), hn::Shr(words, shifts));
}

using TableLanes = std::array<Vec, kTableSize / kLanes>;

// The operands of all codes, which kType must hold exactly.
template <DType kType>
struct Table;

template <>
struct Table<DType::kFloat32> {
  float operands[kTableSize];

  HWY_INLINE void Set(const TableLanes& lanes) {
    for (size_t i = 0; i < lanes.size(); ++i) hn::StoreU(lanes[i], Floats(), operands + i * kLanes);
  }
  HWY_INLINE Vec LookUp(const uint8_t* row, uint64_t position, int part) const {
    return LookUpLanes(Floats(), operands, LoadNibbles(row, position, part));
  }
};

#if HWY_TARGET == HWY_AVX2
// To look up 8 floats, AVX2 needs two slow permutes and a blend. One quick shuffle looks up 16
// bytes, so these tables keep the two bytes of 16-bit operands apart.
template <DType kType>
struct alignas(32) Table {
  using Bytes = hn::Full128<uint8_t>;
  using Halves = hn::Full128<uint16_t>;
  uint8_t low[kTableSize];
  uint8_t high[kTableSize];

  HWY_INLINE void Set(const TableLanes& lanes) {
    const auto first = Narrowed(lanes[0]);
    const auto second = Narrowed(lanes[1]);
    hn::Store(hn::ConcatEven(Bytes(), second, first), Bytes(), low);
    hn::Store(hn::ConcatOdd(Bytes(), second, first), Bytes(), high);
  }

  HWY_INLINE Vec LookUp(const uint8_t* row, uint64_t position, int part) const {
    uint64_t word = 0;
    std::memcpy(&word, row + position / 2, sizeof word);
    const hn::Full128<uint64_t> words;
    const auto both = hn::Shr(hn::Set(words, word), hn::Dup128VecFromValues(words, 0, 4));
    const auto codes = hn::And(hn::BitCast(Bytes(), both), hn::Set(Bytes(), kTableSize - 1));
    const auto lows = hn::TableLookupBytes(hn::Load(Bytes(), low), codes);
    const auto highs = hn::TableLookupBytes(hn::Load(Bytes(), high), codes);
    const auto bits =
        part == 0 ? hn::ZipLower(Halves(), lows, highs) : hn::ZipUpper(Halves(), lows, highs);
    using Half = std::conditional_t<kType == DType::kFloat16, hwy::float16_t, hwy::bfloat16_t>;
    return hn::PromoteTo(Floats(), hn::BitCast(hn::Full128<Half>(), bits));
  }

 private:
  static HWY_INLINE hn::Vec<Bytes> Narrowed(Vec values) {
    if constexpr (kType == DType::kFloat16) {
      return hn::BitCast(Bytes(), hn::DemoteTo(hn::Full128<hwy::float16_t>(), values));
    }
    const auto bits = hn::ShiftRight<16>(hn::BitCast(Ints(), values));
    return hn::BitCast(Bytes(), hn::DemoteTo(hn::Full128<int16_t>(), bits));
  }
};

template <DType kType>
using FastestTable = Table<kType>;
#else
template <DType kType>
using FastestTable = Table<DType::kFloat32>;
#endif

// Each group of each row has a table.
template <typename TableType>
struct Nibbles : Codes<4> {
  int group_shift;
  alignas(64) TableType tables[kMostExtentGroups][kStripRows];

  HWY_INLINE Vec At(int r, int64_t position, int part) const {
    return tables[position >> group_shift][r].LookUp(rows[r], position, part);
  }
};

// `tables` has all the groups of one row after another.
struct NibblesInActOrder : Codes<4> {
  const float* tables;
  int64_t row_floats;
  const int32_t* table_offsets;

  HWY_INLINE Vec At(int r, int64_t position, int part) const {
    const auto indices =
        hn::OrAnd(hn::LoadU(Ints(), table_offsets + position + part * kLanes),
                  LoadNibbles(rows[r], position, part), hn::Set(Ints(), kTableSize - 1));
    return hn::GatherIndex(Floats(), tables + r * row_floats, indices);
  }
};

// NVFP4 and MXFP4. Their groups are too small to be worth a table each, and scaling is exact.
struct ScaledNibbles : Codes<4> {
  int group_shift;
  alignas(64) FastestTable<DType::kFloat16> levels;
  float scales[kStripRows][kMostExtentGroups];

  ScaledNibbles() {
    HWY_ALIGN float values[kTableSize];
    for (int code = 0; code < kTableSize; ++code) values[code] = DecodeE2m1(code);
    TableLanes lanes;
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = hn::Load(Floats(), values + i * kLanes);
    levels.Set(lanes);
  }

  // Gives row `r` the scales of `count` groups from `first`.
  HWY_INLINE void SetScales(const QuantizedView& w, int r, int64_t first, int64_t count) {
    const auto* stored = static_cast<const uint8_t*>(w.scales) + first;
    for (int64_t i = 0; i < count; i += kLanes) {
      Vec values;
      if (w.float_type == DType::kE4m3) {
        values = LoadWidened<DType::kE4m3>(stored + i, count - i);
      } else {  // As DecodeE8m0.
        const Vec exponents = LoadWidened<DType::kUInt8>(stored + i, count - i);
        const auto bits = hn::ShiftLeft<23>(hn::ConvertTo(Ints(), exponents));
        values = hn::BitCast(Floats(), hn::Max(bits, hn::Set(Ints(), 1 << 22)));
      }
      hn::StoreU(values, Floats(), &scales[r][i]);
    }
  }

  HWY_INLINE Vec At(int r, int64_t position, int part) const {
    return hn::Mul(levels.LookUp(rows[r], position, part),
                   hn::Set(Floats(), scales[r][position >> group_shift]));
  }
};

// Fills the tables of `count` groups of int4 codes from `first`, `pitch` apart.
template <Preset kPreset, DType kType, typename TableType>
void BuildOperandTables(const QuantizedView& w, int64_t first, int64_t count, int64_t pitch,
                        TableType* HWY_RESTRICT tables) {
  const Floats d;
  const bool has_second = !w.scheme.symmetric;
  for (int64_t start = first; start < first + count; start += kLanes) {
    const int64_t groups = std::min(kLanes, first + count - start);
    HWY_ALIGN float scales[kLanes];
    HWY_ALIGN float seconds[kLanes];  // What is added to a level before it is scaled, or after.
    const auto* stored = static_cast<const std::byte*>(w.scales);
    hn::Store(stored == nullptr ? hn::Set(d, 16)
                                : LoadWidened<kType>(stored + start * SizeOf(kType), groups),
              d, scales);
    Vec second = hn::Zero(d);
    if (has_second) {
      second =
          kPreset == Preset::kW4a16
              ? hn::Sub(hn::Set(d, kInt4Zero), LoadWidened<DType::kUInt8>(w.zeros + start, groups))
              : LoadWidened<DType::kFloat16>(w.offsets + start, groups);
    }
    hn::Store(second, d, seconds);
    for (int64_t group = 0; group < groups; ++group, tables += pitch) {
      TableLanes lanes;
      for (int i = 0; i < std::ssize(lanes); ++i) {
        Vec operands = hn::Iota(d, i * kLanes - kInt4Zero);
        if (kPreset == Preset::kW4a16 && has_second)
          operands = hn::Add(operands, hn::Set(d, seconds[group]));
        operands = hn::Mul(operands, hn::Set(d, scales[group]));
        if constexpr (kPreset == Preset::kW4a8) {
          operands = hn::Clamp(hn::Round(operands), hn::Set(d, -128), hn::Set(d, 127));
        } else {
          operands = RoundLanes<kType>(operands);
        }
        if constexpr (kPreset == Preset::kW4afp8) {
          if (has_second)
            operands = RoundLanes<kType>(hn::Add(operands, hn::Set(d, seconds[group])));
          operands = RoundLanes<DType::kE4m3>(operands);
        }
        lanes[i] = operands;
      }
      tables->Set(lanes);
    }
  }
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
