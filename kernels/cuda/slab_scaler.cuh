#pragma once

#include <type_traits>
#include <variant>

#include "kernels/cuda/sums.cuh"
#include "kernels/cuda/work.cuh"

namespace quantd::cuda {

// For a format that scales its sums: adds those of each slab to the totals, times the scale of the
// weights' block and that of each token's span.
template <typename F, int kTokens>
class SlabScaler {
  static_assert(F::Decoder::kParamInputs == F::Layout().slab_inputs());

 public:
  // Before the first slab of a segment.
  __device__ void Begin(int first_slab, int first_token) {
    slab_ = first_slab;
    first_token_ = first_token;
#pragma unroll
    for (float2& pair : token_scales_) pair = {1, 1};
  }

  // Starts loading the scales of the worker's next slab. They land while it is multiplied.
  __device__ void Fetch(const TileArgs& args) {
    if (args.span_scales == nullptr) return;
    const int span = slab_ * F::Layout().slab_inputs() / kFp8BlockSize;
    const float* scales = args.span_scales + SpanScaleIndex(first_token_, span, args.epilogue.m);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      token_scales_[group] = *reinterpret_cast<const float2*>(scales + LaneToken(group));
    }
    slab_ += args.step_slabs;
  }

  // `sums` and `weight_scale` are those of the slab that was fetched last.
  template <int kStrips>
  __device__ void Add(const WarpSums<float, kStrips, kTokens>& sums, float weight_scale,
                      WarpSums<float, kStrips, kTokens>& totals) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float factors[] = {token_scales_[group].x * weight_scale,
                               token_scales_[group].y * weight_scale};
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        float& total = totals.cells[group].strips[i / 4].value[i % 4];
        total = fmaf(sums.cells[group].strips[i / 4].value[i % 4], factors[i % 2], total);
      }
    }
  }

 private:
  static constexpr int kGroups = kTokens / kMmaTokens;

  int slab_;
  int first_token_;
  float2 token_scales_[kGroups];
};

template <typename F, int kTokens>
using ScalerOf = std::conditional_t<F::kScalesSums, SlabScaler<F, kTokens>, std::monostate>;

}  // namespace quantd::cuda
