#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/tensor.h"

namespace quantd::client {

// A row-major copy of an array with any strides, such as a transpose, a slice or a broadcast.
// Element [i, j, ...] lies i * byte_strides[0] + j * byte_strides[1] + ... bytes from `first`, so
// strides may be zero or negative. The elements need not be aligned.
absl::StatusOr<Tensor> FromStrided(DType dtype, const Shape& shape, const void* first,
                                   const std::vector<int64_t>& byte_strides);

}  // namespace quantd::client
