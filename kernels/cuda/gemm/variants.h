// The compiled variants of the tiled mainloops.

#pragma once

#include "absl/status/statusor.h"
#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

// Readies on the current GPU those that any plan for this weight can need, so that no call waits
// for that. Blocks may then take up to `shared_bytes`.
absl::Status LoadVariants(const Kernel& kernel, const SlabMatrix& w, Decoding decoding,
                          int shared_bytes);

// Null if the build has none.
const TileKernel* FindVariant(const SlabMatrix& w, Decoding decoding, DType operand,
                              const TilePlan& plan);

}  // namespace quantd::cuda
