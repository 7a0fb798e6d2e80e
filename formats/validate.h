#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "formats/quantized.h"

namespace quantd {

// Checks everything that a kernel or codec relies on: that the scheme is canonical and has exactly
// these tensors, their types and shapes, that every index and zero point is in range, and that
// scales and weights are finite. A failure is InvalidArgument, and its message starts with the name
// of the field.
absl::Status Validate(const Quantized& matrix);

// The first column of row `n` whose weight is not finite in `dtype`. Blocks that are not stored
// cost nothing.
std::optional<int64_t> FindOverflow(const QuantizedView& w, int64_t n, DType dtype);

}  // namespace quantd
