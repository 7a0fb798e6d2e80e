#pragma once

#include <cuda.h>

#include "absl/status/statusor.h"

namespace quantd::cuda {

// Tells TMA how to fetch swizzled boxes of `box_rows` x `box_bytes` (64 or 128) from
// rows of bytes in device memory. `row_bytes` is a multiple of 16.
absl::StatusOr<CUtensorMap> MapRows(void* data, int rows, int row_bytes, int box_rows,
                                    int box_bytes);

}  // namespace quantd::cuda
