// The masks of top-k, which have a bit for each row of the weight.

#pragma once

#include <cstdint>

#include "ops/chain_call.h"

namespace quantd {

// Checks a request's mask for `n` rows of weights and an x or y of that shape. The result is
// [1 or m, ceil(n / 8)], and shares the memory.
absl::StatusOr<Tensor> CheckMask(const Tensor& mask, int64_t n, const Shape& x_shape);

// The bits [first, first + count) of each row of a checked mask. It may share the memory.
absl::StatusOr<Tensor> SliceMask(const Tensor& mask, int64_t first, int64_t count);

// Gives the mask of `rows` to a call with top-k, and leaves out of its ranked_rows the long runs
// that it excludes.
absl::Status AddMask(const RowOptions& rows, ChainCall& call);

}  // namespace quantd
