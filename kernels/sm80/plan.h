// Cutting a GEMM up for the warp mainloop. Pure functions, which need no GPU.

#pragma once

#include <cstdint>
#include <vector>

#include "kernels/sm80/warp_kernel.h"

namespace quantd::cuda {

struct GpuLimits {
  int multiprocessors = 0;
  int block_shared_bytes = 0;
};

// Plans that share tiles have at most this many blocks for each multiprocessor.
inline constexpr int kMaxBlocksPerMultiprocessor = 3;

// What follows from a plan.
struct WarpGeometry {
  int stage_bytes = 0;
  int64_t token_tiles = 0;
  int64_t tiles = 0;
  int tile_steps = 0;             // For block sparsity, the mean.
  int64_t partial_sum_bytes = 0;  // 0 if no tile is shared.
};
WarpGeometry GeometryOf(const SlabMatrix& w, int64_t m, const WarpPlan& plan);

// How many blocks fit on a multiprocessor.
int ResidentBlocks(const WarpPlan& plan, const WarpGeometry& geometry, const GpuLimits& limits);

// The arguments of a launch, but for the pointers to x, y and scratch.
WarpArgs ArgsOf(const SlabMatrix& w, int64_t m, const WarpPlan& plan);

// The plans worth trying for `m` > 0 tokens. All fit `limits`, and there is at least one.
std::vector<WarpPlan> CandidatePlans(const SlabMatrix& w, int64_t m, const GpuLimits& limits);

// The plan that the cost model expects to be fastest.
WarpPlan PlanWarpGemm(const SlabMatrix& w, int64_t m, const GpuLimits& limits);

}  // namespace quantd::cuda
