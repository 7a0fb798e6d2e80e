// What planning needs to know about the numbers of a source. All of it is found on the host.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "formats/tensor.h"
#include "ops/quantize_call.h"

namespace quantd {

// The largest magnitude in a tensor of a wide float type; not finite if any element is not.
float LargestMagnitude(const Tensor& tensor);

// Checks a caller's g_idx for rows of `k` inputs, and sorts the inputs by it. Empty if it says no
// more than the scheme does.
absl::StatusOr<std::optional<ActOrder>> MakeActOrder(const Tensor& g_idx, const Scheme& scheme,
                                                     int64_t k);

// QuantizeSource::shared_largest of fp8 with blocks.
absl::StatusOr<Tensor> LargestOfBlocks(const Tensor& source);

// Checks a caller's Hessian for rows of `k` inputs, and orders the inputs by it.
absl::StatusOr<Calibration> MakeCalibration(const Tensor& hessian, int64_t k, double damping);

// QuantizeSource::pruned_blocks: the nearest whole number to `share` of all blocks, taking those
// with the least sum of squares, and among equals the earlier ones.
absl::StatusOr<Tensor> ChooseBlocksToPrune(const Tensor& source, int block_size, double share);

}  // namespace quantd
