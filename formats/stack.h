#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd {

// One matrix from the rows of one or more valid ones, in order. They must agree in scheme, K, the
// type of their scales, g_idx and both tensor scales. The result shares no memory with them.
absl::StatusOr<Quantized> StackRows(std::span<const Quantized> blocks);

// Rows [first, first + count) of a valid matrix, sharing its memory. Under block sparsity both are
// multiples of the block size.
absl::StatusOr<Quantized> SliceRows(const Quantized& matrix, int64_t first, int64_t count);

}  // namespace quantd
