// Cutting a GEMM up for a tiled mainloop. Pure functions, which need no GPU.

#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/plan/tiling.h"
#include "ops/gemm_call.h"

namespace quantd::cuda {

// A plan that a benchmark found to be faster than the cost model's choice.
struct TunedPlan {
  std::string_view gpu;  // As DeviceInfo::model.
  std::string_view kernel;
  int slab_bytes;
  int64_t panels;
  int k_slabs;
  int64_t tokens;  // As TokenClass gives it.
  TilePlan plan;
};
// The rows of tuned_plans.inc for a model of GPU.
std::span<const TunedPlan> TunedPlansOf(std::string_view gpu);
// Numbers of tokens in one class share a row. Above kMostInvariantTokens they share their plans.
int64_t TokenClass(int64_t m);

struct Costs;

struct GpuLimits {
  int multiprocessors = 0;
  int block_shared_bytes = 0;
  std::span<const TunedPlan> tuned;
  double memory_bytes_per_microsecond = 3.35e6;  // At its peak.
  const Costs* costs = nullptr;                  // In the place of the fitted ones.
};

// Plans that share tiles have at most this many blocks for each multiprocessor.
inline constexpr int kMaxBlocksPerMultiprocessor = 3;

// What follows from a plan.
struct TileGeometry {
  int threads = 0;
  int stage_bytes = 0;  // With warpgroups, of the activations' ring.
  int stage_tokens = 0;
  int staged_bytes = 0;
  int scratch_bytes = 0;
  int shared_bytes = 0;
  int64_t row_tiles = 0;
  int64_t token_tiles = 0;  // For a grouped GEMM, the most that there can be.
  int64_t tiles = 0;
  int tile_steps = 0;             // For block sparsity in the warp mainloop, the mean.
  int64_t partial_sum_bytes = 0;  // 0 if no tile is shared.
};
TileGeometry GeometryOf(const SlabMatrix& w, int64_t m, const TilePlan& plan);

// How many blocks fit on a multiprocessor.
int ResidentBlocks(const TilePlan& plan, const TileGeometry& geometry, const GpuLimits& limits);

// For TileOrder.
int64_t MostSwizzleWidth(const SlabMatrix& w, const TilePlan& plan);

// The narrowest loop of the plan's variant that holds so many tokens.
int WidthFor(const SlabMatrix& w, const TilePlan& plan, int64_t tokens);

// The tile and workers of a plan with TilePlan::shares_weights.
constexpr TilePlan SharingWeights(int tile_tokens) {
  return {.mainloop = Mainloop::kWarpgroup,
          .tile_tokens = tile_tokens,
          .tile_panels = kSharedPanels,
          .workers = tile_tokens / kWorkerTokens,
          .shares_weights = true};
}

// Gives a plan for warpgroups rings of as many steps as pay and fit. The one that holds fewer grows
// first, if a stage of slabs counts for `slab_steps`.
TilePlan Deepened(const SlabMatrix& w, int64_t m, TilePlan plan, const GpuLimits& limits,
                  int slab_steps = 1);

std::string Describe(const TilePlan& plan);

// The arguments of a launch, but for the pointers to x, y and scratch.
TileArgs ArgsOf(const SlabMatrix& w, int64_t m, const TilePlan& plan, const TileGeometry& geometry);

// How the warpgroup mainloop fetches the activations of a tile with so many tokens.
TokenCopy TokenCopyFor(const SlabMatrix& w, const TilePlan& plan, const TileGeometry& geometry,
                       int tokens, int x_row_bytes);

// The plans worth trying for `m` > 0 tokens. All fit `limits`, and there is at least one.
std::vector<TilePlan> CandidatePlans(const Kernel& kernel, const SlabMatrix& w, int64_t m,
                                     const GpuLimits& limits);

// Those that divide the work as `division` does, and so give the same bits, for no more tokens than
// it was made for. There is at least one.
std::vector<TilePlan> NarrowedPlans(const Kernel& kernel, const SlabMatrix& w, int64_t m,
                                    TilePlan division, const GpuLimits& limits);

// The tuned plan, or else the one that the cost model expects to be fastest. Either keeps the
// promise of kMostInvariantTokens.
TilePlan PlanTiles(const Kernel& kernel, const SlabMatrix& w, int64_t m, const GpuLimits& limits);

// A call of a grouped GEMM. Its routes are known only on the GPU, so plans are made for even ones.
struct Routing {
  int64_t tokens = 0;
  int routes = 0;      // Of each token.
  int limbs = 1;       // The kernel's rows for each route.
  bool gates = false;  // Whether it applies Epilogue::gate.
  int last_variant =
      0;  // TilePlan::compiled_tokens of the layer's GEMM before it, if there is one.

  int64_t rows() const { return tokens * routes * limbs; }
  auto operator<=>(const Routing&) const = default;
};

// As CandidatePlans and PlanTiles, with the promise of kMostInvariantTokens for `tokens`.
std::vector<TilePlan> GroupedPlans(const Kernel& kernel, const SlabMatrix& w,
                                   const Routing& routing, const GpuLimits& limits);
TilePlan PlanGroupedTiles(const Kernel& kernel, const SlabMatrix& w, const Routing& routing,
                          const GpuLimits& limits);

}  // namespace quantd::cuda
