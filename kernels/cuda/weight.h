// A weight as the GPU's kernels take it: one block of memory that somebody else owns.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "kernels/cuda/caps.h"
#include "kernels/cuda/common/block_layout.h"
#include "kernels/cuda/plan/slab_plan.h"

namespace quantd::cuda {

// Null pointers are absent parts.
struct PackedWeight {
  // Rows [first, first + count). `first` is a multiple of 256.
  PackedWeight Rows(int64_t first, int64_t count) const;

  // That of one expert, but for its factors.
  PackedWeight OfExpert(int expert) const;

  const Kernel* kernel = nullptr;  // That it is arranged for.
  // For the FP4 kernels, only its scheme, its type and its number of rows are set.
  SlabMatrix slabs;
  Decoding decoding = Decoding::kAsStored;
  const std::byte* fp4_codes = nullptr;
  const std::byte* fp4_scales = nullptr;
  // The input in each of the `columns` columns of the activations, if they must be reordered.
  const int32_t* order = nullptr;
  int columns = 0;
  float largest_operand = 0;  // No GemmOperand exceeds it, if activations are not quantized.
  const float* channel_scales = nullptr;  // With experts, they hold the tensor scales too.
  const float* bias = nullptr;
};

// All that is known of a block. It holds no address, so it is good in any process with the same
// GpuCaps::SharingKey.
struct WeightLayout {
  PackedWeight In(void* block) const;
  // The matrix without its tensors, which is what a call is checked against.
  Quantized Outline() const;
  // Readies its kernels on the current GPU. It must come before the first launch.
  absl::Status LoadKernels(const GpuCaps& caps) const;

  Scheme scheme;
  int64_t k = 0;
  std::optional<TensorScale> tensor_scale;
  std::optional<TensorScale> input_scale;

  int kernel = 0;    // Its place in Kernels(), or else past the end for the plain one.
  SlabMatrix slabs;  // Without its pointers.
  Decoding decoding = Decoding::kAsStored;
  int columns = 0;
  float largest_operand = 0;
  Part words, panel_starts, runs, live, fp4_codes, fp4_scales, order, channel_scales, bias;
  int64_t size_bytes = 0;
};

// A layout, and what the host has worked out of the block's contents.
struct WeightPlan {
  WeightLayout layout;
  std::vector<Quantized> matrices;  // To pack: one, or each expert. MXFP4 has been narrowed.
  SlabPlan slabs;
  std::vector<float> channel_scales;
};

absl::StatusOr<WeightPlan> PlanWeight(const GpuCaps& caps, const Quantized& matrix, bool has_bias);

// The rows of 1 to kMostStacked weights as one, in their own memory. It has no channel scales and
// no bias: the caller joins those. FailedPrecondition if the weights are not alike enough.
absl::StatusOr<PackedWeight> Stack(std::span<const PackedWeight> weights);

}  // namespace quantd::cuda
