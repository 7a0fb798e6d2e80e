#pragma once

#include "kernels/cuda/gemm/decoders.cuh"

namespace quantd::cuda {

// The upper four of a word's picks. The integer pipe is the busy one, and an addition moves these
// bits on another: as float16 they are positive and finite.
__device__ inline uint32_t UpperHalf(uint32_t picks) {
  return (Halves{picks}.Both(1) + Halves{0}).bits;
}

// Grouped w4a8 and w4afp8: 11 instructions a word, and under 3 more for the tables.
//
// A group's codes stand for 16 bytes. The four lanes that share a row work out four each and pass
// them round; codes then only pick among them. Tables take 8 registers a strip, so this suits only
// warps that have one strip.
template <DType kType>
struct Int4Table : GroupScales<DType::kFloat16> {
  static constexpr Decoding kDecoding = Decoding::kInt4Table;
  static constexpr DType kOperand = kType;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamInputs = 128;

  Halves own_codes[2];
  ptx::Words<4> tables[2];

  __device__ Int4Table() : GroupScales({0}) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto code =
          static_cast<float>(static_cast<int>(threadIdx.x % 4 * 4) + 2 * i - kInt4Zero);
      own_codes[i] = {ptx::KeepInRegister(Halves::Of(code, code + 1).bits)};
    }
  }

  __device__ void LoadStripParams(uint32_t address, bool has_second) {
    GroupScales::LoadStripParams(address, kType == DType::kE4m3 && has_second);
    const uint32_t own[] = {Entries(0), Entries(1)};
#pragma unroll
    for (int i = 0; i < 8; ++i) tables[i % 2][i / 2] = __shfl_sync(~0U, own[i % 2], i / 2, 4);
  }

  // As Int4ToE4m3 and Int4Rescaled round them.
  __device__ uint32_t Entries(int row) const {
    const Halves scale = Scale(0, row);
    if constexpr (kType == DType::kE4m3) {
      const Halves offset = Halves{second[0]}.Both(row);
      return ptx::ToE4m3Quad((own_codes[0] * scale + offset).bits,
                             (own_codes[1] * scale + offset).bits);
    } else {
      const auto rescale = [scale](Halves codes) {
        return codes.Fma(scale, Halves::Of(1024 + 256)).AtLeast(1024 + 128).AtMost(1024 + 383).bits;
      };
      return __byte_perm(rescale(own_codes[0]), rescale(own_codes[1]), 0x6420);
    }
  }

  // Each half of a word is one register's four codes.
  __device__ Fragment Decode(const uint32_t* words, int) const {
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const uint32_t word = words[reg / 2];
      const ptx::Words<4>& table = tables[reg % 2];
      const uint32_t both = ptx::AndOr(word, 0x77777777, 0);
      const uint32_t picks = reg % 2 == 0 ? both : UpperHalf(both);
      const uint32_t upper = ptx::Permute(word << 4, word, reg % 2 == 0 ? 0xD9C8 : 0xFBEA);
      a[reg] = ptx::Select(upper, ptx::Permute(table[2], table[3], picks),
                           ptx::Permute(table[0], table[1], picks));
    }
    return a;
  }
};

// MXFP4 as e4m3: 7 instructions a word, and 3 for the tables.
//
// A fragment is one block of each row. Its scale moves the exponents in a table of the eight
// magnitudes, which mxfp4.h keeps among e4m3's normal numbers.
struct E2m1Table {
  static constexpr Decoding kDecoding = Decoding::kE2m1Table;
  static constexpr DType kOperand = DType::kE4m3;
  static constexpr int kCodeBits = 4;
  static constexpr int kParamBytes = 1;
  static constexpr int kParamInputs = kMxfp4GroupSize;
  static constexpr int kParamPlanes = 1;
  static constexpr float kSumScale = 1;

  ptx::Words<2> scales;  // A bundle: [fragment][row].

  __device__ void LoadStripParams(uint32_t address, bool) { scales = ptx::LoadShared<2>(address); }

  __device__ Fragment Decode(const uint32_t* words, int fragment) const {
    // A stored scale is 8 times its exponent, plus this.
    constexpr uint32_t kOne = 8 * (15 + kE2m1ScaleShift);
    Fragment a;
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const int row = reg % 2;
      const uint32_t scale = __byte_perm(scales[fragment / 2], 0, 0x4440 + fragment % 2 * 2 + row);
      const uint32_t low = scale * 0x01010100 + (0x3C383000 - kOne * 0x01010100);
      const uint32_t high = scale * 0x01010101 + (0x4C484440 - kOne * 0x01010101);
      const uint32_t word = words[reg / 2];
      const uint32_t both = ptx::AndOr(word, 0x77777777, 0);
      a[reg] = ptx::AndOr(word << 4 * row, 0x80808080,
                          ptx::Permute(low, high, row == 0 ? both : UpperHalf(both)));
    }
    return a;
  }
};

}  // namespace quantd::cuda
