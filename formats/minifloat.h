// Conversions between float and the narrow float types, with the same bits on host and GPU.
// All round to nearest, ties to even, and keep subnormals.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "formats/host_device.h"

namespace quantd {

inline constexpr float kFloat16Max = 65504.0F;
inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kE2m1Max = 6.0F;

QUANTD_HD uint32_t FloatToBits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

QUANTD_HD float BitsToFloat(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

QUANTD_HD float QuietNan() { return BitsToFloat(0x7FC00000); }
QUANTD_HD bool IsNan(float value) { return (FloatToBits(value) & 0x7FFFFFFF) > 0x7F800000; }
QUANTD_HD bool IsFinite(float value) { return (FloatToBits(value) & 0x7FFFFFFF) < 0x7F800000; }
QUANTD_HD float Clamp(float value, float low, float high) {
  if (value < low) return low;
  return value > high ? high : value;
}

namespace internal {

// The magnitude bits of a narrow float, for a finite `magnitude` that does not round past its
// range.
template <int kMantissaBits, int kBias>
QUANTD_HD uint32_t EncodeMagnitude(float magnitude) {
  constexpr uint32_t kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  const uint32_t bits = FloatToBits(magnitude);
  if (bits < kRebias + (1U << 23)) {
    // Adding a number whose last place is the subnormal step lets the adder do the rounding.
    constexpr uint32_t kAligner = kRebias + ((kDropped + 1) << 23);
    return FloatToBits(magnitude + BitsToFloat(kAligner)) - kAligner;
  }
  const uint32_t odd = (bits >> kDropped) & 1;
  return (bits - kRebias + (1U << (kDropped - 1)) - 1 + odd) >> kDropped;
}

template <int kMantissaBits, int kBias>
QUANTD_HD float DecodeMagnitude(uint32_t bits) {
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  if (bits < (1U << kMantissaBits)) {
    return static_cast<float>(bits) * BitsToFloat(kRebias - (uint32_t{kMantissaBits - 1} << 23));
  }
  return BitsToFloat((bits << (23 - kMantissaBits)) + kRebias);
}

}  // namespace internal

// Overflows to infinity.
QUANTD_HD uint16_t EncodeFloat16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  if (IsNan(value)) return 0x7FFF;
  const uint32_t sign = (FloatToBits(value) >> 16) & 0x8000;
  const float magnitude = fabsf(value);
  const uint32_t bits =
      magnitude >= 65520.0F ? 0x7C00 : internal::EncodeMagnitude<10, 15>(magnitude);
  return static_cast<uint16_t>(sign | bits);
#endif
}

QUANTD_HD float DecodeFloat16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t wide = magnitude >= 0x7C00
                            ? 0x7F800000 | (magnitude << 13)
                            : FloatToBits(internal::DecodeMagnitude<10, 15>(magnitude));
  return BitsToFloat(((bits & 0x8000U) << 16) | wide);
#endif
}

// Overflows to infinity.
QUANTD_HD uint16_t EncodeBFloat16(float value) {
  if (IsNan(value)) return 0x7FFF;
  const uint32_t bits = FloatToBits(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

QUANTD_HD float DecodeBFloat16(uint16_t bits) { return BitsToFloat(uint32_t{bits} << 16); }

// Saturates at 448, also for infinity.
QUANTD_HD uint8_t EncodeE4m3(float value) {
  if (IsNan(value)) return 0x7F;
  const uint32_t sign = (FloatToBits(value) >> 24) & 0x80;
  return static_cast<uint8_t>(sign |
                              internal::EncodeMagnitude<3, 7>(Clamp(fabsf(value), 0, kE4m3Max)));
}

QUANTD_HD float DecodeE4m3(uint8_t bits) {
  if ((bits & 0x7F) == 0x7F) return QuietNan();
  const float magnitude = internal::DecodeMagnitude<3, 7>(bits & 0x7FU);
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

// Saturates at 6. The sign bit is set exactly when value < 0, so -0.0 gives code 0. e2m1 has no
// NaN: callers rule it out first.
QUANTD_HD uint8_t EncodeE2m1(float value) {
  const uint32_t bits = internal::EncodeMagnitude<1, 1>(Clamp(fabsf(value), 0, kE2m1Max));
  return static_cast<uint8_t>((value < 0 ? 8 : 0) | (bits & 7));
}

QUANTD_HD float DecodeE2m1(uint8_t code) {
  const float magnitude = internal::DecodeMagnitude<1, 1>(code & 7U);
  return (code & 8) != 0 ? -magnitude : magnitude;
}

// e8m0 is 2^(bits - 127). Its NaN, 255, stands for infinity here. `power` is such a power of two.
QUANTD_HD uint8_t EncodeE8m0(float power) { return static_cast<uint8_t>(FloatToBits(power) >> 23); }
QUANTD_HD float DecodeE8m0(uint8_t bits) {
  return bits == 0 ? 0x1p-127F : BitsToFloat(uint32_t{bits} << 23);
}

}  // namespace quantd
