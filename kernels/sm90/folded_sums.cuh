#pragma once

#include "kernels/cuda/sums.cuh"
#include "kernels/sm90/hopper.cuh"

namespace quantd::cuda {

// Keeps FP8 sums short for workers that have registers for only 16 bits of each total. A fold
// leaves the upper bits of a total there, as a bfloat16, and the rest in the sum, where it is too
// small to cost the tensor cores any precision.
//
// Sums lie as the A operand of mma.sync does. So a product with the identity widens four of them
// and adds them, in one instruction instead of eight. The identity's zeros would pass a NaN on to
// other tokens, so x has none here: not in its rows, nor in those of the tile that lie beyond it.
template <int kTokens>
class FoldedSums {
 public:
  using Sums = WarpSums<float, 1, kTokens>;

  __device__ void Clear() {
#pragma unroll
    for (auto& upper : uppers_) upper = {};
    slabs_ = 0;
  }

  // Asked before each slab.
  __device__ bool IsDue() {
    const bool due = slabs_ == kFoldedSlabs;
    slabs_ = due ? 1 : slabs_ + 1;
    return due;
  }

  __device__ void Fold(Sums& sums) {
    const uint32_t identity = Identity();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      auto& four = sums.cells[group].strips[0].value;
      Add(uppers_[group], identity, four);
      uppers_[group] = {Uppers(four[0], four[1]), Uppers(four[2], four[3])};
      Add(uppers_[group], identity ^ 0x80008000, four);
#pragma unroll
      for (float& sum : four) cute::warpgroup_fence_operand(sum);
    }
  }

  // Makes `sums` the totals.
  __device__ void Unfold(Sums& sums) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Add(uppers_[group], Identity(), sums.cells[group].strips[0].value);
    }
  }

 private:
  static constexpr int kGroups = kTokens / kMmaTokens;

  // This lane's two elements of it.
  __device__ static uint32_t Identity() {
    constexpr uint32_t kOne = 0x3F80;
    const uint32_t lane = threadIdx.x % 32;
    return lane / 8 == lane % 4 ? kOne << 16 * (lane / 4 % 2) : 0;
  }

  __device__ static uint32_t Uppers(float first, float second) {
    return ptx::Permute(__float_as_uint(first), __float_as_uint(second), 0x7632);
  }

  __device__ static void Add(const ptx::Words<2>& a, uint32_t b, float (&sums)[4]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
  }

  ptx::Words<2> uppers_[kGroups];
  int slabs_;  // Since the last fold.
};

}  // namespace quantd::cuda
