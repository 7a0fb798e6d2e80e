// The decoders whose scales go on the sums in float32, under the contract of decoders.cuh.

#pragma once

#include "kernels/cuda/gemm/byte_decoders.cuh"

namespace quantd::cuda {

// No tensor-core type holds a code times such a scale. But a code less its zero point is exact in
// float16, so that is multiplied, and the scale goes on the sums of each kParamInputs.
template <DType kType, int kBits, int kInputs = kSmallestGroup>
struct Centred {
  static constexpr Decoding kDecoding =
      kBits == 4 ? Decoding::kInt4Centred : Decoding::kUInt8Centred;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = kBits;
  static constexpr int kParamBytes = 4;
  static constexpr int kParamInputs = kInputs;
  static constexpr int kParamPlanes = 2;
  static constexpr int kPlaneBytes = kMaxStrips * kStripRows * kParamBytes;
  static constexpr float kSumScale = 1;
  using P = Half2<kType>;

  // Of this lane's eight rows.
  struct Plane {
    ptx::Words<4> halves[2];

    __device__ static Plane Load(uint32_t address) {
      return {{ptx::LoadShared<4>(address), ptx::LoadShared<4>(address + 16)}};
    }
    __device__ float operator[](int row) const { return __uint_as_float(halves[row / 4][row % 4]); }
  };

  Plane scales;
  P zeros[kMaxStrips];

  __device__ Centred() {
#pragma unroll
    for (P& of_strip : zeros) of_strip = Biases() + P::Of(kBits == 4 ? kInt4Zero : kUInt8Zero);
  }

  __device__ void LoadParams(uint32_t address, bool has_second) {
    scales = Plane::Load(address);
    if (!has_second) return;
    const Plane points = Plane::Load(address + kPlaneBytes);
#pragma unroll
    for (int strip = 0; strip < kMaxStrips; ++strip) {
      zeros[strip] = Biases() + P::Of(points[2 * strip], points[2 * strip + 1]);
    }
  }
  __device__ void LoadStripParams(uint32_t address, bool has_second) {
    const ptx::Words<2> pair = ptx::LoadShared<2>(address);
    scales.halves[0] = {pair[0], pair[1]};
    if (!has_second) return;
    const ptx::Words<2> points = ptx::LoadShared<2>(address + kPlaneBytes);
    zeros[0] = Biases() + P::Of(__uint_as_float(points[0]), __uint_as_float(points[1]));
  }

  __device__ Fragment Decode(const uint32_t* words, int strip) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      if constexpr (kBits == 4) {
        a[reg] = Centre<kType>(words[0], reg, zeros[strip]).bits;
      } else {
        a[reg] =
            (UInt8Scaled<kType>::Biased(words[reg / 2], reg % 2) - zeros[strip].Both(reg % 2)).bits;
      }
    }
    return a;
  }

  // Of one of this lane's eight rows.
  __device__ float ScaleOf(int row) const { return scales[row]; }

  __device__ static P Biases() {
    return kBits == 4 ? P::Of(CodeBias(kType, 0), CodeBias(kType, 1)) : P::Of(ByteBias(kType));
  }
};

// MXFP4 whose scales lie too far apart for E2m1Scaled.
struct E2m1Unscaled {
  static constexpr Decoding kDecoding = Decoding::kE2m1Unscaled;
  static constexpr DType kOperand = DType::kFloat16;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamBytes = 1;
  static constexpr int kParamInputs = kMxfp4GroupSize;
  static constexpr int kParamPlanes = 1;
  static constexpr float kSumScale = 1;

  ptx::Words<2> exponents;

  __device__ void LoadParams(uint32_t address, bool) { exponents = ptx::LoadShared<2>(address); }
  __device__ void LoadStripParams(uint32_t address, bool) { LoadParams(address, false); }

  __device__ Fragment Decode(const uint32_t* words, int /*strip*/) const {
    // A code's bits read as its value times float16's smallest normal number.
    const auto factor = Half2<kOperand>::Of(0x1p14F);
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg)
      a[reg] = (E2m1Scaled<kOperand>::Code(words[0], reg) * factor).bits;
    return a;
  }

  __device__ float ScaleOf(int row) const {
    return DecodeE8m0(static_cast<uint8_t>(exponents[row / 4] >> 8 * (row % 4)));
  }
};

}  // namespace quantd::cuda
