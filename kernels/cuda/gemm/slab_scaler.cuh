#pragma once

#include <type_traits>
#include <variant>

#include "kernels/cuda/gemm/sums.cuh"
#include "kernels/cuda/gemm/work.cuh"

namespace quantd::cuda {

// For a format that scales its sums: adds those of each slab to the totals, times the scale of the
// weights' block and that of each token's span. To spare registers, a lane holds the scales of
// every 32nd token, and passes them round.
template <typename F, int kTokens>
class SlabScaler {
  static_assert(kFp8BlockSize % F::Layout().slab_inputs() == 0);

 public:
  // Before the first slab of a segment.
  __device__ void Begin(const TileArgs& args, int first_slab, int first_token) {
    slab_ = first_slab;
    first_token_ = first_token;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      factors_[i] = 0;
      next_scales_[i] = 1;
    }
    Fetch(args);
  }

  // Goes on to the worker's next slab, whose scales the decoder holds.
  __device__ void Advance(const TileArgs& args, const typename F::Decoder& decoder) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) factors_[i] = next_scales_[i] * decoder.scale;
    slab_ += args.step_slabs;
    Fetch(args);
  }

  // For the lane's two tokens in a group, in the slab that it has advanced to.
  __device__ float2 FactorsOf(int group) const {
    return {__shfl_sync(~0U, factors_[group / 4], LaneToken(group % 4)),
            __shfl_sync(~0U, factors_[group / 4], LaneToken(group % 4) + 1)};
  }

  // `sums` are those of the slab that it has advanced to.
  template <int kStrips, int kTotalTokens>
  __device__ void Add(const WarpSums<float, kStrips, kTokens>& sums,
                      WarpSums<float, kStrips, kTotalTokens>& totals) const {
#pragma unroll
    for (int group = 0; group < kTokens / kMmaTokens; ++group) {
      const float2 factors = FactorsOf(group);
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        float& total = totals.cells[group].strips[i / 4].value[i % 4];
        total = fmaf(sums.cells[group].strips[i / 4].value[i % 4],
                     i % 2 == 0 ? factors.x : factors.y, total);
      }
    }
  }

 private:
  static constexpr int kHeld = CeilDiv(kTokens, 32);

  // A whole step ahead, since a trip to L2 takes as long.
  __device__ void Fetch(const TileArgs& args) {
    if (args.span_scales == nullptr || slab_ >= args.panel_slabs) return;
    const int span = slab_ * F::Layout().slab_inputs() / kFp8BlockSize;
    const float* scales = args.span_scales + SpanScaleIndex(first_token_, span, args.epilogue.m);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) next_scales_[i] = scales[32 * i + threadIdx.x % 32];
  }

  int slab_;  // That of next_scales_.
  int first_token_;
  float next_scales_[kHeld];
  float factors_[kHeld];
};

template <typename F, int kTokens>
using ScalerOf = std::conditional_t<F::kScalesSums, SlabScaler<F, kTokens>, std::monostate>;

}  // namespace quantd::cuda
