// The order in which block-scaled tensor cores read NVFP4's block scales: tiles of 128 rows by 4
// blocks, each 512 consecutive bytes. Rows and blocks are padded to whole tiles with zero bytes.

#pragma once

#include <cstdint>

#include "formats/host_device.h"

namespace quantd {

// The place of the scale of the `block`-th run of 16 weights in `row`.
QUANTD_HD constexpr int64_t SwizzledScaleIndex(int64_t row, int64_t block, int64_t blocks_per_row) {
  const int64_t tile = row / 128 * CeilDiv(blocks_per_row, 4) + block / 4;
  return 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + block % 4;
}

// The size of the scales with their padding.
QUANTD_HD constexpr int64_t SwizzledScaleBytes(int64_t rows, int64_t blocks_per_row) {
  return RoundUp(rows, 128) * RoundUp(blocks_per_row, 4);
}

}  // namespace quantd
