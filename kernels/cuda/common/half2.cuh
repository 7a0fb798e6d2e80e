#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "formats/dtype.h"

namespace quantd::cuda {

// As std::bit_cast, which nvcc cannot compile for most arrays.
template <typename To, typename From>
__device__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Two 16-bit floats in a register, the first in its low half. No operation here is ever fused with
// another.
template <DType kType>
struct Half2 {
  using Native = std::conditional_t<kType == DType::kFloat16, __half2, __nv_bfloat162>;
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kInfinities = kType == DType::kFloat16 ? 0x7C007C00 : 0x7F807F80;
  uint32_t bits;

  __device__ static Half2 From(Native value) { return {reinterpret_cast<uint32_t&>(value)}; }
  __device__ static Half2 Of(float low, float high) {
    if constexpr (kType == DType::kFloat16) {
      return From(__floats2half2_rn(low, high));
    } else {
      return From(__floats2bfloat162_rn(low, high));
    }
  }
  __device__ static Half2 Of(float value) { return Of(value, value); }
  __device__ Native native() const { return reinterpret_cast<const Native&>(bits); }

  __device__ float At(int half) const {
    if constexpr (kType == DType::kFloat16)
      return DecodeFloat16(static_cast<uint16_t>(bits >> (16 * half)));
    return BitsToFloat(half == 0 ? bits << 16 : bits & 0xFFFF0000);
  }

  // One half in both places, which costs nothing: instructions can select halves of their operands.
  __device__ Half2 Both(int half) const {
    return From(half == 0 ? Native(native().x, native().x) : Native(native().y, native().y));
  }
  __device__ Half2 operator-() const { return From(__hneg2(native())); }
  __device__ Half2 operator+(Half2 b) const { return From(__hadd2_rn(native(), b.native())); }
  __device__ Half2 operator-(Half2 b) const { return From(__hsub2_rn(native(), b.native())); }
  __device__ Half2 operator*(Half2 b) const { return From(__hmul2_rn(native(), b.native())); }
  __device__ Half2 Fma(Half2 b, Half2 c) const {
    return From(__hfma2(native(), b.native(), c.native()));
  }
  __device__ Half2 Abs() const { return From(__habs2(native())); }
  __device__ Half2 Min(Half2 b) const { return From(__hmin2(native(), b.native())); }
  __device__ Half2 Max(Half2 b) const { return From(__hmax2(native(), b.native())); }
  __device__ Half2 AtLeast(float low) const { return Max(Of(low)); }
  __device__ Half2 AtMost(float high) const { return Min(Of(high)); }
};
using Halves = Half2<DType::kFloat16>;

// The bits of a Half2 of float16 or bfloat16.
__device__ inline uint32_t Narrow(DType dtype, float low, float high) {
  return dtype == DType::kFloat16 ? Halves::Of(low, high).bits
                                  : Half2<DType::kBFloat16>::Of(low, high).bits;
}

// The low halves of two registers, or their high halves.
__device__ inline uint32_t LowHalves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x5410);
}
__device__ inline uint32_t HighHalves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7632);
}

}  // namespace quantd::cuda
