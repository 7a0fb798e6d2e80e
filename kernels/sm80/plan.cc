#include "kernels/sm80/plan.h"

#include <algorithm>
#include <bit>
#include <set>

#include "kernels/sm80/cost_model.h"

namespace quantd::cuda {
namespace {

constexpr int kSumBytes = 4;

int TileTokens(const SlabMatrix& w, int64_t m) {
  if (w.scheme.sparsity == Sparsity::kBlock) return m <= 16 ? 16 : kMaxTileTokens;
  return static_cast<int>(std::bit_ceil(std::clamp<uint64_t>(m, kMmaTokens, kMaxTileTokens)));
}

// Adds the depths of ring and the numbers of blocks that suit a shape of tile.
void AddPlans(const SlabMatrix& w, int64_t m, WarpPlan plan, const GpuLimits& limits,
              std::vector<WarpPlan>& plans) {
  const WarpGeometry geometry = GeometryOf(w, m, plan);
  const int64_t steps = geometry.tiles * geometry.tile_steps;
  const bool can_share = w.scheme.sparsity != Sparsity::kBlock && steps <= INT32_MAX;
  for (plan.stages = kMinStages; plan.stages <= kMaxStages; ++plan.stages) {
    const int most_resident = ResidentBlocks(plan, geometry, limits);
    if (most_resident == 0) return;
    std::set<int64_t> counts = {geometry.tiles};
    for (int resident = 1; resident <= most_resident && can_share; ++resident) {
      const int64_t slots = std::min<int64_t>(resident * limits.multiprocessors, steps);
      counts.insert(slots);
      if (geometry.tiles < slots) counts.insert(slots / geometry.tiles * geometry.tiles);
    }
    for (const int64_t blocks : counts) {
      plan.blocks = blocks;
      // Every scheduler needs two warps, or it idles whenever its one does.
      const bool fills =
          4 * blocks * plan.warps >= 3 * 8 * limits.multiprocessors || plan.warps == 8;
      if (!fills && blocks != *counts.rbegin()) continue;
      plan.finishes_apart = false;
      if (blocks == geometry.tiles || plan.tile_tokens <= kMostTokensFinishedInPlace)
        plans.push_back(plan);
      plan.finishes_apart = true;
      if (blocks != geometry.tiles && plan.tile_tokens > kMmaTokens) plans.push_back(plan);
    }
  }
}

}  // namespace

WarpGeometry GeometryOf(const SlabMatrix& w, int64_t m, const WarpPlan& plan) {
  const SlabLayout& layout = w.layout;
  const int step_slabs = plan.warps / plan.tile_panels;
  const int load_bytes =
      plan.warps * layout.slab_bytes() + step_slabs * plan.tile_tokens * TokenPitch(layout);
  const int exchange_bytes = plan.warps * layout.rows() *
                             std::min(plan.tile_tokens, kExchangedGroups * kMmaTokens) * kSumBytes;
  WarpGeometry geometry{.stage_bytes = RoundUp(std::max(load_bytes, exchange_bytes), 128),
                        .token_tiles = CeilDiv(m, plan.tile_tokens),
                        .tile_steps = std::max(CeilDiv(w.slabs_per_panel, step_slabs), 1)};
  geometry.tiles = CeilDiv(w.panels(), plan.tile_panels) * geometry.token_tiles;
  if (plan.blocks != geometry.tiles) {
    const int tile_bytes = plan.tile_panels * layout.rows() * plan.tile_tokens * kSumBytes;
    geometry.partial_sum_bytes = 2 * plan.blocks * tile_bytes;
  }
  return geometry;
}

int ResidentBlocks(const WarpPlan& plan, const WarpGeometry& geometry, const GpuLimits& limits) {
  constexpr int kRegisters = 65536;
  constexpr int kReservedSharedBytes = 1024;
  const int by_registers =
      kRegisters / (32 * plan.warps * RoundUp(RegistersFor(plan.tile_tokens), 8));
  return std::min(by_registers, (limits.block_shared_bytes + kReservedSharedBytes) /
                                    (plan.stages * geometry.stage_bytes + kReservedSharedBytes));
}

WarpArgs ArgsOf(const SlabMatrix& w, int64_t m, const WarpPlan& plan) {
  const WarpGeometry geometry = GeometryOf(w, m, plan);
  WarpArgs args{.slabs = reinterpret_cast<const std::byte*>(w.words),
                .slab_bytes = w.layout.slab_bytes(),
                .panel_slabs = w.slabs_per_panel,
                .panels = static_cast<int>(w.panels()),
                .panel_shift = std::countr_zero(static_cast<unsigned>(plan.tile_panels)),
                .step_slabs = plan.warps / plan.tile_panels,
                .stages = plan.stages,
                .stage_bytes = geometry.stage_bytes,
                .tokens_offset = plan.warps * w.layout.slab_bytes(),
                .tile_cells = plan.tile_panels * plan.tile_tokens / kMmaTokens,
                .has_second_plane = w.layout.param_planes == 2,
                .token_tiles = Divisor(geometry.token_tiles),
                .schedule = Schedule::Of(geometry.tiles, geometry.tile_steps, plan.blocks),
                .panel_starts = w.panel_starts,
                .runs = w.runs};
  for (int group = 0; group < kMaxSlabGroups; ++group) {
    args.param_offsets[group] = w.layout.ParamOffset(group * kSmallestGroup);
  }
  return args;
}

std::vector<WarpPlan> CandidatePlans(const SlabMatrix& w, int64_t m, const GpuLimits& limits) {
  // The panels of a block-sparse matrix each need other activations, so a tile has only one.
  const bool block_sparse = w.scheme.sparsity == Sparsity::kBlock;
  std::vector<int> token_counts = {TileTokens(w, m)};
  // Half the tokens decode every weight twice, but leave a small matrix more tiles and less to add
  // up.
  if (token_counts[0] == kMaxTileTokens && !block_sparse)
    token_counts.push_back(kMaxTileTokens / 2);
  std::vector<WarpPlan> plans;
  for (const int tokens : token_counts) {
    for (const int warps : {4, 8}) {
      for (int panels = 1; panels <= (block_sparse ? 1 : warps); panels *= 2) {
        AddPlans(w, m, {.tile_tokens = tokens, .tile_panels = panels, .warps = warps}, limits,
                 plans);
      }
    }
  }
  return plans;
}

WarpPlan PlanWarpGemm(const SlabMatrix& w, int64_t m, const GpuLimits& limits) {
  return std::ranges::min(CandidatePlans(w, m, limits), {}, [&](const WarpPlan& plan) {
    return EstimateMicroseconds(w, m, plan, limits);
  });
}

}  // namespace quantd::cuda
