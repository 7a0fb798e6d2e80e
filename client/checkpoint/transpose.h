#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "formats/tensor.h"

namespace quantd::checkpoint {

// `count` columns of a matrix of elements of up to 32 bits, from `first`, as the rows of a new one.
absl::StatusOr<Tensor> TransposeColumns(const Tensor& matrix, int64_t first, int64_t count);

}  // namespace quantd::checkpoint
