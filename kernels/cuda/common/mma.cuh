// The mma.sync instructions, all in one shape: 16 weight rows of 32 bytes by 8 tokens.
//
// Counted in bytes, every type lays out its fragments alike, so one mainloop serves them all. The
// 2:4 forms take the kept half of 64 bytes, and so twice the activations.

#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/dtype.h"
#include "kernels/cuda/common/ptx.cuh"

namespace quantd::cuda {

using Fragment = ptx::Words<4>;

template <DType kType>
using SumOf = std::conditional_t<kType == DType::kInt8, int, float>;

// The operands that all the instructions below share.
#define QUANTD_MMA_SUMS(constraint) \
  constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])
#define QUANTD_MMA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])
#define QUANTD_MMA_DENSE " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#define QUANTD_MMA_SPARSE \
  " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"

template <DType kType>
__device__ inline void Mma(SumOf<kType> (&totals)[4], const Fragment& a, const uint32_t* b) {
  if constexpr (kType == DType::kE4m3) {
    // FP8 tensor cores keep too few bits to carry a long sum, so each product is added outside
    // them.
    float sums[4] = {};
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" QUANTD_MMA_DENSE
        : QUANTD_MMA_SUMS("+f")
        : QUANTD_MMA_INPUTS);
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += sums[i];
  } else if constexpr (auto& sums = totals; kType == DType::kFloat16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" QUANTD_MMA_DENSE
        : QUANTD_MMA_SUMS("+f")
        : QUANTD_MMA_INPUTS);
  } else if constexpr (kType == DType::kBFloat16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" QUANTD_MMA_DENSE
        : QUANTD_MMA_SUMS("+f")
        : QUANTD_MMA_INPUTS);
  } else {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32" QUANTD_MMA_DENSE
        : QUANTD_MMA_SUMS("+r")
        : QUANTD_MMA_INPUTS);
  }
}

// In 16 bits, `kLanePair` says which half of every four lanes holds the metadata.
template <DType kType, int kLanePair>
__device__ inline void SparseMma(SumOf<kType> (&sums)[4], const Fragment& a, const uint32_t* b,
                                 uint32_t meta) {
  if constexpr (kType == DType::kFloat16) {
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32" QUANTD_MMA_SPARSE
        : QUANTD_MMA_SUMS("+f")
        : QUANTD_MMA_INPUTS, "r"(b[2]), "r"(b[3]), "r"(meta), "n"(kLanePair));
  } else if constexpr (kType == DType::kBFloat16) {
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32" QUANTD_MMA_SPARSE
        : QUANTD_MMA_SUMS("+f")
        : QUANTD_MMA_INPUTS, "r"(b[2]), "r"(b[3]), "r"(meta), "n"(kLanePair));
  } else {
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32" QUANTD_MMA_SPARSE
        : QUANTD_MMA_SUMS("+r")
        : QUANTD_MMA_INPUTS, "r"(b[2]), "r"(b[3]), "r"(meta), "n"(0));
  }
}

#undef QUANTD_MMA_SUMS
#undef QUANTD_MMA_INPUTS
#undef QUANTD_MMA_DENSE
#undef QUANTD_MMA_SPARSE

}  // namespace quantd::cuda
