#pragma once

#include "kernels/cuda/gemm/decoders.cuh"

namespace quantd::cuda {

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

  // The integer pipe is the busy one. An addition moves these bits on another: as float16 they are
  // positive and finite.
  __device__ static uint32_t UpperHalf(uint32_t picks) {
    return (Halves{picks}.Both(1) + Halves{0}).bits;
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

}  // namespace quantd::cuda
