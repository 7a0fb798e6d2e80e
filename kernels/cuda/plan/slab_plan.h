// Deciding, on the host, how a matrix goes into slabs. Needs no CUDA.

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/quantized.h"
#include "kernels/cuda/layout/slab_codec.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

struct SlabPlan {
  SlabMatrix matrix;  // Without its pointers.
  Decoding decoding = Decoding::kAsStored;
  int64_t slabs = 0;  // With experts, of each.
  int columns = 0;    // Of the activations: K, or more if act-order groups had to be padded.
  // What the pointers of SlabSource and SlabMatrix point to; empty where they are null.
  std::vector<int32_t> order;  // With experts, a row for each.
  std::vector<int32_t> panel_starts;
  std::vector<int32_t> runs;

  int64_t size_bytes() const {
    return std::max(matrix.experts, 1) * slabs * matrix.layout.slab_bytes();
  }
  // Of SlabMatrix::live, which grows with the dense shape and so is never made on the host.
  int64_t live_bytes() const {
    if (!matrix.layout.block_sparse || !matrix.layout.for_warpgroups) return 0;
    return matrix.panels() * CeilDiv(matrix.k_slabs, 32) * int64_t{sizeof(LiveSlabs)};
  }
};

// One layout for a matrix, or for all its experts. `kernel` is a tiled one, or is the plain one.
SlabPlan PlanSlabs(std::span<const Quantized> matrices, const Kernel& kernel);

}  // namespace quantd::cuda
