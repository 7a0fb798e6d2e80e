#pragma once

#include <type_traits>
#include <variant>

#include "kernels/cuda/gemm/sums.cuh"
#include "kernels/cuda/gemm/work.cuh"

namespace quantd::cuda {

// For a format that scales its sums: adds those of each slab to the totals, times the scale of the
// weights' block and that of each token's span.
template <typename F, int kTokens>
class SlabScaler {
  static_assert(F::Decoder::kParamInputs == F::Layout().slab_inputs());

 public:
  // Before the first slab of a segment.
  __device__ void Begin(const TileArgs& args, int first_slab, int first_token) {
    slab_ = first_slab;
    first_token_ = first_token;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      factors_[group] = {};
      next_scales_[group] = {1, 1};
    }
    Fetch(args);
  }

  // Goes on to the worker's next slab, whose weights have that scale.
  __device__ void Advance(const TileArgs& args, float weight_scale) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      factors_[group] = {next_scales_[group].x * weight_scale,
                         next_scales_[group].y * weight_scale};
    }
    slab_ += args.step_slabs;
    Fetch(args);
  }

  // `sums` are those of the slab that it has advanced to.
  template <int kStrips>
  __device__ void Add(const WarpSums<float, kStrips, kTokens>& sums,
                      WarpSums<float, kStrips, kTokens>& totals) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        float& total = totals.cells[group].strips[i / 4].value[i % 4];
        total = fmaf(sums.cells[group].strips[i / 4].value[i % 4],
                     i % 2 == 0 ? factors_[group].x : factors_[group].y, total);
      }
    }
  }

 private:
  static constexpr int kGroups = kTokens / kMmaTokens;

  // A whole step ahead, since a trip to L2 takes as long.
  __device__ void Fetch(const TileArgs& args) {
    if (args.span_scales == nullptr || slab_ >= args.panel_slabs) return;
    const int span = slab_ * F::Layout().slab_inputs() / kFp8BlockSize;
    const float* scales = args.span_scales + SpanScaleIndex(first_token_, span, args.epilogue.m);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      next_scales_[group] = *reinterpret_cast<const float2*>(scales + LaneToken(group));
    }
  }

  int slab_;  // That of next_scales_.
  int first_token_;
  float2 next_scales_[kGroups];
  float2 factors_[kGroups];
};

template <typename F, int kTokens>
using ScalerOf = std::conditional_t<F::kScalesSums, SlabScaler<F, kTokens>, std::monostate>;

}  // namespace quantd::cuda
