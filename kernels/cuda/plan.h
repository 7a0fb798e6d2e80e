// Cutting a GEMM up for a tiled mainloop. Pure functions, which need no GPU.

#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cuda/tiling.h"

namespace quantd::cuda {

struct GpuLimits {
  int multiprocessors = 0;
  int block_shared_bytes = 0;
};

// Plans that share tiles have at most this many blocks for each multiprocessor.
inline constexpr int kMaxBlocksPerMultiprocessor = 3;

// What follows from a plan.
struct TileGeometry {
  int threads = 0;
  int stage_bytes = 0;
  int shared_bytes = 0;
  int64_t token_tiles = 0;
  int64_t tiles = 0;
  int tile_steps = 0;             // For block sparsity, the mean.
  int64_t partial_sum_bytes = 0;  // 0 if no tile is shared.
};
TileGeometry GeometryOf(const SlabMatrix& w, int64_t m, const TilePlan& plan);

// How many blocks fit on a multiprocessor.
int ResidentBlocks(const TilePlan& plan, const TileGeometry& geometry, const GpuLimits& limits);

// The arguments of a launch, but for the pointers to x, y and scratch.
TileArgs ArgsOf(const SlabMatrix& w, int64_t m, const TilePlan& plan);

// The plans worth trying for `m` > 0 tokens. All fit `limits`, and there is at least one.
std::vector<TilePlan> CandidatePlans(Mainloop mainloop, const SlabMatrix& w, int64_t m,
                                     const GpuLimits& limits);

// The plan that the cost model expects to be fastest, among those that keep the promise of
// kMostInvariantTokens.
TilePlan PlanTiles(Mainloop mainloop, const SlabMatrix& w, int64_t m, const GpuLimits& limits);

}  // namespace quantd::cuda
