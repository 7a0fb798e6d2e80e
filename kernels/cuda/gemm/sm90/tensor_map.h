#pragma once

#include <cuda.h>

#include "absl/status/statusor.h"

namespace quantd::cuda {

// Tells TMA how to fetch swizzled boxes of `box_rows` x `box_bytes` (64 or 128) from
// rows of bytes in device memory. `row_bytes` is a multiple of 16. With several `boxes`, a copy
// fetches so many side by side, and rows must have whole ones.
absl::StatusOr<CUtensorMap> MapRows(void* data, int rows, int row_bytes, int box_rows,
                                    int box_bytes, int boxes = 1);

}  // namespace quantd::cuda
