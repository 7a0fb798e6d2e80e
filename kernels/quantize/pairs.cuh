// Two 16-bit floats in a register, the first in its low half.

#pragma once

#include <cstdint>

#include "formats/dtype.h"

namespace quantd::cuda {

template <DType kType>
struct Pairs {
  static_assert(kType == DType::kFloat16 || kType == DType::kBFloat16);
  static constexpr bool kHalf = kType == DType::kFloat16;
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kInfinities = kHalf ? 0x7C007C00 : 0x7F807F80;

  __device__ static uint32_t Of(float first, float second) {
    uint32_t pair;
    if constexpr (kHalf) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
  }

  __device__ static float At(uint32_t pair, int index) {
    if constexpr (kHalf) return DecodeFloat16(static_cast<uint16_t>(pair >> (16 * index)));
    return BitsToFloat(index == 0 ? pair << 16 : pair & 0xFFFF0000);
  }

  __device__ static uint32_t Abs(uint32_t a) {
    if constexpr (kHalf) {
      asm("abs.f16x2 %0, %0;" : "+r"(a));
    } else {
      asm("abs.bf16x2 %0, %0;" : "+r"(a));
    }
    return a;
  }

  __device__ static uint32_t Min(uint32_t a, uint32_t b) {
    if constexpr (kHalf) {
      asm("min.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  __device__ static uint32_t Max(uint32_t a, uint32_t b) {
    if constexpr (kHalf) {
      asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  // The explicit rounding keeps the assembler from fusing the two.
  __device__ static uint32_t Add(uint32_t a, uint32_t b)
    requires kHalf
  {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  __device__ static uint32_t Multiply(uint32_t a, uint32_t b)
    requires kHalf
  {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  __device__ static uint32_t Fma(uint32_t a, uint32_t b, uint32_t c)
    requires kHalf
  {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

// The low halves of two registers, or their high halves.
__device__ inline uint32_t LowHalves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x5410);
}
__device__ inline uint32_t HighHalves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7632);
}

}  // namespace quantd::cuda
