// Decoders: packed words and their scales in, the A operand of one tensor instruction out.
//
// Each yields exactly the value that GemmOperand in formats/decode.h defines. A lane holds two rows
// of each strip. In a word of nibbles they alternate, and nibbles i and i + 4 are the two halves of
// a register; only e2m1 and tables have orders of their own.
//
// At small M the issue slots that decoding takes decide whether a kernel keeps up with memory, so
// each decoder notes what it costs for a word of eight weights.

#pragma once

#include <concepts>
#include <cstdint>

#include "kernels/cuda/common/half2.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/layout/slab_layout.h"
#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

template <typename D>
concept Decoder = requires(D decoder, const uint32_t* words) {
  { D::kDecoding } -> std::convertible_to<Decoding>;
  { D::kOperand } -> std::convertible_to<DType>;
  { D::kCodeBits } -> std::convertible_to<int>;
  // The size of one scale (0 without any), the fewest inputs that share one, and the most planes.
  { D::kParamBytes } -> std::convertible_to<int>;
  { D::kParamInputs } -> std::convertible_to<int>;
  { D::kParamPlanes } -> std::convertible_to<int>;
  // What the sums must be multiplied by.
  { D::kSumScale } -> std::convertible_to<float>;
  // Takes this lane's scales for one strip from shared memory, and says if a second plane follows.
  // It is then decoded as strip 0, unless scales are bundled. The warp mainloop calls LoadParams.
  decoder.LoadStripParams(uint32_t{}, bool{});
  { decoder.Decode(words, /*strip=*/int{}) } -> std::same_as<Fragment>;
};

// Shifts `word` so that its bit `from` becomes bit `to`.
__device__ inline uint32_t Move(uint32_t word, int from, int to) {
  return to >= from ? word << (to - from) : word >> (from - to);
}

// The zero points of a symmetric strip's two rows, as the slabs would store them.
template <DType kType>
__device__ inline Half2<kType> SymmetricZeros() {
  return Half2<kType>::Of(CodeBias(kType, 0) + kInt4Zero, CodeBias(kType, 1) + kInt4Zero);
}

// Register `reg` of a word of 4-bit codes, less their zero point, exactly. A nibble ORed into the
// mantissa of a number whose last place is 1 reads as that number plus the code.
template <DType kType>
__device__ inline Half2<kType> Centre(uint32_t word, int reg, Half2<kType> zeros) {
  using P = Half2<kType>;
  const P zero = zeros.Both(reg % 2);
  if constexpr (kType == DType::kBFloat16) {
    constexpr uint32_t k128 = 0x43004300;
    return P{ptx::AndOr(word >> (4 * reg), 0x000F000F, k128)} - zero;
  } else {
    constexpr uint32_t k1024 = 0x64006400;
    const uint32_t bytes = word >> (8 * (reg / 2));
    if (reg % 2 == 0) return P{ptx::AndOr(bytes, 0x000F000F, k1024)} - zero;
    // The mantissa has room for the upper nibble too, which saves its shift: 1024 + 16 q.
    return P{ptx::AndOr(bytes, 0x00F000F0, k1024)}.Fma(P::Of(1.0F / 16), -zero);
  }
}

// What the decoders with 16-bit scales share.
template <DType kType>
struct GroupScales {
  static constexpr int kParamBytes = 2;
  static constexpr int kParamPlanes = 2;
  static constexpr int kPlaneBytes = kMaxStrips * kStripRows * kParamBytes;
  static constexpr float kSumScale = 1;

  ptx::Words<kMaxStrips> scales;
  ptx::Words<kMaxStrips> second;  // Zero points or offsets.

  __device__ explicit GroupScales(Half2<kType> absent) {
#pragma unroll
    for (uint32_t& word : second.word) word = absent.bits;
  }
  __device__ void LoadParams(uint32_t address, bool has_second) {
    scales = ptx::LoadShared<kMaxStrips>(address);
    ptx::LoadSharedIf(has_second, address + kPlaneBytes, second);
  }
  __device__ void LoadStripParams(uint32_t address, bool has_second) {
    scales[0] = ptx::LoadShared<1>(address)[0];
    ptx::LoadSharedIf(has_second, address + kPlaneBytes, second[0]);
  }
  __device__ Half2<kType> Scale(int strip, int reg) const {
    return Half2<kType>{scales[strip]}.Both(reg % 2);
  }
};

// What the decoders without scales share.
struct NoParams {
  static constexpr int kParamBytes = 0;
  static constexpr int kParamInputs = 1;
  static constexpr int kParamPlanes = 0;
  static constexpr float kSumScale = 1;
  __device__ void LoadParams(uint32_t, bool) {}
  __device__ void LoadStripParams(uint32_t, bool) {}
};

// w16a16 and w8a8.
template <DType kType>
struct AsStored : NoParams {
  static constexpr Decoding kDecoding = Decoding::kAsStored;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = 8 * SizeOf(kType);

  __device__ Fragment Decode(const uint32_t* words, int) const {
    return {words[0], words[1], words[2], words[3]};
  }
};

// w4a16: 13 instructions, 15 in bfloat16.
template <DType kType>
struct Int4Scaled : GroupScales<kType> {
  static constexpr Decoding kDecoding = Decoding::kInt4Scaled;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamInputs = kSmallestGroup;

  __device__ Int4Scaled() : GroupScales<kType>(SymmetricZeros<kType>()) {}

  // Subtract, then scale. One FMA would round (1024 + zero) * scale, which can move a weight by
  // half a quantization step.
  __device__ Fragment Decode(const uint32_t* words, int strip) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[reg] = (Centre<kType>(words[0], reg, {this->second[strip]}) * this->Scale(strip, reg)).bits;
    }
    return a;
  }
};

// Symmetric w4a16 with bfloat16 scales below kFusedScaleLimit: 11 instructions. A code dropped
// across the border of exponent and mantissa reads as itself times 2^-129. Both terms of the FMA
// are then exact, so it rounds as Int4Scaled does.
struct Int4Fused {
  static constexpr Decoding kDecoding = Decoding::kInt4Fused;
  static constexpr DType kOperand = DType::kBFloat16;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamBytes = 2;
  static constexpr int kParamInputs = kSmallestGroup;
  static constexpr int kParamPlanes = 1;
  static constexpr float kSumScale = 1;
  using P = Half2<kOperand>;

  P factors;
  P offsets;

  // Only warpgroups have it.
  __device__ void LoadStripParams(uint32_t address, bool) {
    offsets = P{ptx::LoadShared<1>(address)[0]} * P::Of(-kInt4Zero);
    factors = offsets * P::Of(-0x1p126F);
  }

  __device__ Fragment Decode(const uint32_t* words, int /*strip*/) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const P codes{Move(words[0], 4 * reg, 4) & 0x00F000F0};
      a[reg] = codes.Fma(factors.Both(reg % 2), offsets.Both(reg % 2)).bits;
    }
    return a;
  }
};

// w4a8 per channel: 3 instructions. A nibble in the top of a byte is 16 times its value.
struct Int4Shifted : NoParams {
  static constexpr Decoding kDecoding = Decoding::kInt4Shifted;
  static constexpr DType kOperand = DType::kInt8;
  static constexpr int kCodeBits = 4;

  __device__ Fragment Decode(const uint32_t* words, int) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[reg] = ptx::AndXor(words[reg / 2] << (reg % 2 == 0 ? 4 : 0), 0xF0F0F0F0, 0x80808080);
    }
    return a;
  }
};

// Grouped w4a8: 17 instructions, 25 with the clamp.
template <bool kClamps>
struct Int4Rescaled : GroupScales<DType::kFloat16> {
  static constexpr Decoding kDecoding =
      kClamps ? Decoding::kInt4RescaledClamped : Decoding::kInt4Rescaled;
  static constexpr DType kOperand = DType::kInt8;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamInputs = 128;

  __device__ Int4Rescaled() : GroupScales({0}) {}

  __device__ Fragment Decode(const uint32_t* words, int strip) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const uint32_t even = Rescale(words[reg / 2], strip, reg % 2).bits;
      const uint32_t odd = Rescale(words[reg / 2], strip, reg % 2 + 2).bits;
      a[reg] = __byte_perm(even, odd, 0x6240) ^ 0x80808080;
    }
    return a;
  }

  // From 1024 to 2048 float16 counts in ones, so the FMA rounds the exact product to an integer,
  // and leaves it, plus 128, in the low byte.
  __device__ Halves Rescale(uint32_t word, int strip, int reg) const {
    const Halves centred = Centre(word, reg, SymmetricZeros<DType::kFloat16>());
    const Halves rounded = centred.Fma(Scale(strip, reg), Halves::Of(1024 + 128));
    return kClamps ? rounded.AtLeast(1024).AtMost(1024 + 255) : rounded;
  }
};

// w4afp8, as e4m3 (23 instructions, from sm89) or as float16 with the same values (41).
template <DType kType>
struct Int4ToE4m3 : GroupScales<DType::kFloat16> {
  static constexpr Decoding kDecoding = Decoding::kInt4ToE4m3;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamInputs = 128;

  __device__ Int4ToE4m3() : GroupScales({0}) {}

  __device__ Fragment Decode(const uint32_t* words, int strip) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      if constexpr (kType == DType::kE4m3) {
        const uint32_t quad = ptx::ToE4m3Quad(Scaled(words[reg / 2], strip, reg % 2).bits,
                                              Scaled(words[reg / 2], strip, reg % 2 + 2).bits);
        a[reg] = __byte_perm(quad, 0, 0x3120);
      } else {
        a[reg] = RoundToE4m3(Scaled(words[0], strip, reg)).bits;
      }
    }
    return a;
  }

  __device__ Halves Scaled(uint32_t word, int strip, int reg) const {
    return Centre(word, reg, SymmetricZeros<DType::kFloat16>()) * Scale(strip, reg) +
           Halves{second[strip]}.Both(reg % 2);
  }

  // The last place of 192 times a number's power of two is e4m3's step at that number, so adding
  // that and taking it away again rounds as e4m3 does. Below 2^-6 the step stays the same.
  __device__ static Halves RoundToE4m3(Halves value) {
    const Halves clamped = value.AtLeast(-kE4m3Max).AtMost(kE4m3Max);
    const Halves power = Halves{clamped.bits & 0x7C007C00}.AtLeast(0x1p-6F);
    return power.Fma(Halves::Of(-192), power.Fma(Halves::Of(192), clamped));
  }
};

// NVFP4, and MXFP4 as mxfp4.h narrows it: 15 instructions with the scales, 19 in bfloat16. A code's
// three magnitude bits, dropped across the border of exponent and mantissa, read as its value times
// the type's smallest normal number, subnormal 0.5 included. Times the stored scale that gives
// code * scale / 2^7, exactly.
template <DType kType>
struct E2m1Scaled {
  static constexpr Decoding kDecoding = Decoding::kE2m1;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamBytes = 1;
  static constexpr int kParamInputs = kNvfp4GroupSize;
  static constexpr int kParamPlanes = 1;
  static constexpr float kSumScale = 1 << (14 - kE2m1ScaleShift);
  static constexpr int kMantissaBits = kType == DType::kFloat16 ? 10 : 7;

  ptx::Words<kMaxStrips / 2> scales;

  __device__ void LoadParams(uint32_t address, bool) {
    scales = ptx::LoadShared<kMaxStrips / 2>(address);
  }
  // A bundle of scales, whose fragments are then decoded as strips.
  __device__ void LoadStripParams(uint32_t address, bool) { LoadParams(address, false); }

  __device__ Fragment Decode(const uint32_t* words, int strip) const {
    // bfloat16's smallest normal number is 2^-112 of float16's: its scales get that much larger.
    constexpr uint32_t kUpperExponent = kType == DType::kFloat16 ? 0 : 0x70007000;
    constexpr int kScaleBit = kMantissaBits - 3;
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const Half2<kType> two_strips{ptx::AndOr(Move(scales[strip / 2], 8 * (reg % 2), kScaleBit),
                                               0x00FF00FF << kScaleBit, kUpperExponent)};
      a[reg] = (Code(words[0], reg) * two_strips.Both(strip % 2)).bits;
    }
    return a;
  }

  __device__ static Half2<kType> Code(uint32_t word, int reg) {
    constexpr int kCodeBit = kMantissaBits - 1;
    constexpr uint32_t kMagnitudes = 0x00070007 << kCodeBit;
    constexpr uint32_t kSigns = 0x80008000;
    if constexpr (kType == DType::kBFloat16) {
      // Even registers lie a byte above odd ones. One product moves both sign and magnitude, and
      // their stray copies land on bits that the mask clears.
      const int magnitude = E2m1MagnitudeBit(reg | 1);
      const int sign = E2m1SignBit(reg | 1);
      const uint32_t codes =
          word >> (reg % 2 == 0 ? 8 : 0) & 0x00010001 * (7 << magnitude | 1 << sign);
      return {codes * (1U << (kCodeBit - magnitude) | 1U << (15 - sign)) & (kSigns | kMagnitudes)};
    }
    const auto magnitudes = [word](int of) { return Move(word, E2m1MagnitudeBit(of), kCodeBit); };
    const auto signs = [word](int of) { return Move(word, E2m1SignBit(of), 15); };
    // One step gives registers 2 and 3 the places that 0 and 1 have.
    const uint32_t placed = reg < 2 ? word : ptx::Select(0x80808080, signs(2), magnitudes(2));
    return {placed << 8 * (reg % 2) & (kSigns | kMagnitudes)};
  }
};

// Another decoder, for activations that have a scale for each span. SlabScaler applies those.
template <typename Base, Decoding kDecodingArg>
struct InSpans : Base {
  static constexpr Decoding kDecoding = kDecodingArg;
  static constexpr float scale = 1;  // Of the slab.
};

}  // namespace quantd::cuda
