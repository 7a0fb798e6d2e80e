// Decoders of 8-bit codes, under the contract of decoders.cuh.
//
// Where bytes are widened, a word holds two of each of a lane's two rows. The rows alternate, and
// bytes i and i + 2 are the two halves of a register.

#pragma once

#include "kernels/cuda/gemm/decoders.cuh"

namespace quantd::cuda {

// w8a16: 6 instructions for a word of four weights, 11 in bfloat16.
template <DType kType>
struct UInt8Scaled : GroupScales<kType> {
  static constexpr Decoding kDecoding = Decoding::kUInt8Scaled;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = 8;
  static constexpr int kParamInputs = kSmallestGroup;
  using P = Half2<kType>;

  __device__ UInt8Scaled() : GroupScales<kType>(P::Of(ByteBias(kType) + kUInt8Zero)) {}

  __device__ Fragment Decode(const uint32_t* words, int strip) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const P centred = Biased(words[reg / 2], reg % 2) - P{this->second[strip]}.Both(reg % 2);
      a[reg] = (centred * this->Scale(strip, reg)).bits;
    }
    return a;
  }

  // A row's two codes plus ByteBias, exactly.
  __device__ static P Biased(uint32_t word, int row) {
    if constexpr (kType == DType::kFloat16) {
      return {ptx::Permute(word, 0x64646464, row == 0 ? 0x4240 : 0x4341)};
    } else {
      // The mantissa has room for only seven bits. The eighth says whether to take 128 or 256 away.
      const uint32_t bytes = word >> (8 * row);
      return P{ptx::AndOr(bytes, 0x007F007F, 0x43004300)} -
             P{ptx::AndXor(bytes, 0x00800080, 0x43804380)};
    }
  }
};

// fp8 with one scale for a row or a tensor: as it is stored, or as float16 in 9 instructions for a
// word of four weights.
template <DType kType>
struct E4m3Codes : NoParams {
  static constexpr Decoding kDecoding = Decoding::kE4m3;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = 8;

  __device__ Fragment Decode(const uint32_t* words, int) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      a[reg] = kType == DType::kE4m3 ? words[reg] : Widen(words[reg / 2] << (8 - 8 * (reg % 2)));
    }
    return a;
  }

  // The upper byte of each half. Under float16's longer exponent it reads as 2^-8 of its value,
  // subnormals included.
  __device__ static uint32_t Widen(uint32_t word) {
    return (Halves{ptx::AndOr(word >> 1, 0x3F803F80, word & 0x80008000)} * Halves::Of(256)).bits;
  }
};

// fp8 in square blocks. No tensor-core type holds a code times its scale, so SlabScaler applies the
// scale to the sums. A slab lies within one block, and all of a lane's rows share it.
template <DType kType>
struct E4m3Blocks : E4m3Codes<kType> {
  static constexpr Decoding kDecoding = Decoding::kE4m3Blocks;
  static constexpr int kParamBytes = 4;
  static constexpr int kParamInputs = kFp8BlockSize / SizeOf(kType);
  static constexpr int kParamPlanes = 1;

  float scale = 0;

  __device__ void LoadParams(uint32_t address, bool) {
    scale = __uint_as_float(ptx::LoadShared<1>(address)[0]);
  }
  __device__ void LoadStripParams(uint32_t address, bool) { LoadParams(address, false); }
};

}  // namespace quantd::cuda
