#pragma once

#include <bit>

#include "kernels/sm90/multiplier.cuh"

namespace quantd::cuda {

// Keeps FP8 sums short for workers that have no registers for totals. Shared memory itself has
// room for only 16 bits of each. So a fold leaves the upper bits of a total there, and the rest in
// the sum, where it is too small to cost the tensor cores any precision.
template <typename F, int kTokens>
class FoldedSums {
 public:
  __device__ FoldedSums(const TileArgs& args, const GroupRole& role, uint4* memory)
      : own_(memory + args.group.folds_offset / sizeof(uint4) +
             role.worker * kQuads * kGroupThreads + threadIdx.x % kGroupThreads) {}

  __device__ void Clear() const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) own_[i * kGroupThreads] = {};
  }

  // With kLast, `sums` become the totals.
  template <bool kLast>
  __device__ void Fold(GroupSums<F, kTokens>& sums) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      auto words = std::bit_cast<ptx::Words<4>>(own_[i * kGroupThreads]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float* pair = &sums.cells[2 * i + j / 2].strips[0].value[2 * (j % 2)];
        pair[0] += __uint_as_float(words[j] << 16);
        pair[1] += __uint_as_float(words[j] & 0xFFFF0000);
        if constexpr (kLast) continue;
        words[j] = __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
        pair[0] -= __uint_as_float(words[j] << 16);
        pair[1] -= __uint_as_float(words[j] & 0xFFFF0000);
        cute::warpgroup_fence_operand(pair[0]);
        cute::warpgroup_fence_operand(pair[1]);
      }
      if (!kLast) own_[i * kGroupThreads] = std::bit_cast<uint4>(words);
    }
  }

 private:
  static constexpr int kQuads = kTokens / 16;
  uint4* own_;
};

}  // namespace quantd::cuda
