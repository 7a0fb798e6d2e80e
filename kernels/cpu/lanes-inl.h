// The vectors of one instruction set. Highway includes a source file once for each set, and flips
// HWY_TARGET_TOGGLE in between, so that this guard lets the header in each time.

#if defined(QUANTD_CPU_LANES_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_CPU_LANES_TOGGLE
#undef QUANTD_CPU_LANES_TOGGLE
#else
#define QUANTD_CPU_LANES_TOGGLE
#endif

#include "hwy/highway.h"
#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kMaxLanes>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());
using Vec = hn::Vec<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using Ints = hn::RebindToSigned<Floats>;

// The sets with wider vectors convert float16 in hardware.
inline constexpr bool kConvertsHalves = kLanes >= 8;

// A vector of the `count` elements at `data`, and then zeros. An e4m3 must not be NaN.
template <DType kType>
HWY_INLINE Vec LoadWidened(const void* data, int64_t count = kLanes) {
  const Floats d;
  const auto load = [&]<typename T>(T /*type*/) HWY_ATTR {
    const hn::Rebind<T, Floats> narrow;
    return count >= kLanes ? hn::LoadU(narrow, static_cast<const T*>(data))
                           : hn::LoadN(narrow, static_cast<const T*>(data), count);
  };
  if constexpr (kType == DType::kFloat32) {
    return load(float{});
  } else if constexpr (kType == DType::kBFloat16) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(Words(), load(uint16_t{}))));
  } else if constexpr (kType == DType::kInt8) {
    return hn::ConvertTo(d, hn::PromoteTo(Ints(), load(int8_t{})));
  } else if constexpr (kType == DType::kUInt8) {
    return hn::ConvertTo(d, hn::PromoteTo(Ints(), load(uint8_t{})));
  } else if constexpr (kType == DType::kE4m3 && kConvertsHalves) {
    // The same bits in a float16 are a number 2^8 times smaller. Widening that is quick even if it
    // is subnormal, while multiplying a subnormal float32 takes an Intel core over 100 cycles.
    const hn::Rebind<int16_t, Floats> shorts;
    const auto bits = hn::ShiftLeft<7>(hn::PromoteTo(shorts, load(int8_t{})));
    const auto kept = hn::AndNot(hn::Set(shorts, 0x4000), bits);
    return hn::Mul(hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), kept)),
                   hn::Set(d, 0x1p8F));
  } else if constexpr (kType == DType::kE4m3) {
    // The same bits in a float32 are a number 2^120 times smaller.
    const auto bits = hn::ShiftLeft<20>(hn::PromoteTo(Ints(), load(int8_t{})));
    const auto kept = hn::And(hn::BitCast(Words(), bits), hn::Set(Words(), 0x87F00000));
    return hn::Mul(hn::BitCast(d, kept), hn::Set(d, 0x1p120F));
  } else if constexpr (kConvertsHalves) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), load(uint16_t{})));
  } else {
    std::array<float, kLanes> values{};
    for (int64_t i = 0; i < std::min(count, kLanes); ++i) values[i] = LoadFloat(kType, data, i);
    return hn::LoadU(d, values.data());
  }
}

// As RoundTo, for numbers that are not NaN.
template <DType kType>
HWY_INLINE Vec RoundLanes(Vec values) {
  const Floats d;
  if constexpr (kType == DType::kFloat32) {
    return values;
  } else if constexpr (kType == DType::kBFloat16) {
    const auto bits = hn::BitCast(Words(), values);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
    const auto sum = hn::Add(hn::Add(bits, odd), hn::Set(Words(), 0x7FFF));
    return hn::BitCast(d, hn::And(sum, hn::Set(Words(), 0xFFFF0000)));
  } else if constexpr (kType == DType::kE4m3) {
    // Adding 2^20 times a number's binade leaves three bits of its fraction.
    const Vec magnitude = hn::Min(hn::Abs(values), hn::Set(d, kE4m3Max));
    const Vec binade = hn::Max(hn::And(magnitude, hn::Inf(d)), hn::Set(d, 0x1p-6F));
    const Vec aligner = hn::Mul(binade, hn::Set(d, 0x1p20F));
    return hn::CopySignToAbs(hn::Sub(hn::Add(magnitude, aligner), aligner), values);
  } else if constexpr (kConvertsHalves) {
    return hn::PromoteTo(d, hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), values));
  } else {
    std::array<float, kLanes> lanes;
    hn::StoreU(values, d, lanes.data());
    for (float& lane : lanes) lane = RoundTo(kType, lane);
    return hn::LoadU(d, lanes.data());
  }
}

// As ScaleInteger without an offset.
template <DType kType>
HWY_INLINE Vec ScaleCodes(Vec codes, Vec scales, Vec zeros) {
  return RoundLanes<kType>(hn::Mul(hn::Sub(codes, zeros), scales));
}

// As ScaleInteger, for a vector of the codes of w8a16; with kType kE4m3, as Dequantized for fp8.
template <DType kType>
HWY_INLINE Vec ScaleBytes(const uint8_t* codes, Vec scales, Vec zeros, int64_t count = kLanes) {
  if constexpr (kType == DType::kE4m3) {
    return hn::Mul(LoadWidened<kType>(codes, count), scales);
  } else {
    return ScaleCodes<kType>(LoadWidened<DType::kUInt8>(codes, count), scales, zeros);
  }
}

// A table of kTableSize fits one or two wide vectors, which one instruction can index. Only the
// low four bits of each code count.
template <class D>
HWY_INLINE hn::Vec<D> LookUpLanes(D d, const float* table, hn::Vec<Ints> codes) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX3_DL
  return hn::TableLookupLanes(hn::LoadU(d, table), hn::Indices512<float>{codes.raw});
#elif HWY_TARGET == HWY_AVX2
  const hn::Indices256<float> indices{codes.raw};
  return hn::IfNegativeThenElse(hn::BitCast(d, hn::ShiftLeft<28>(codes)),
                                hn::TableLookupLanes(hn::LoadU(d, table + kLanes), indices),
                                hn::TableLookupLanes(hn::LoadU(d, table), indices));
#else
  return hn::GatherIndex(d, table, hn::And(codes, hn::Set(Ints(), kTableSize - 1)));
#endif
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
