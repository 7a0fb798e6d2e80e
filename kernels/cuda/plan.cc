#include "kernels/cuda/plan.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "kernels/cuda/cost_model.h"

namespace quantd::cuda {
namespace {

constexpr int kSumBytes = 4;
constexpr int kBarrierBytes = 16;

bool IsBlockSparse(const SlabMatrix& w) { return w.scheme.sparsity == Sparsity::kBlock; }

// The smallest tile that holds all tokens, or else the largest. Then the smaller ones that are
// worth trying: they decode every weight again, but leave a small matrix more tiles and less to add
// up.
std::vector<int> TokenCounts(Mainloop mainloop, const SlabMatrix& w, int64_t m) {
  if (IsBlockSparse(w)) return {m <= 16 ? 16 : 64};
  const bool fp8 = w.scheme.preset == Preset::kW4afp8 && w.layout.operand_bytes == 1;
  const auto [least, most] =
      mainloop == Mainloop::kWarp ? std::pair(kMmaTokens, MostWarpTokens(fp8)) : std::pair(32, 256);
  std::vector<int> counts = {static_cast<int>(std::bit_ceil(std::clamp<uint64_t>(m, least, most)))};
  while (counts.back() > 32 && counts.size() < 3) counts.push_back(counts.back() / 2);
  return counts;
}

std::vector<int> WorkerCounts(Mainloop mainloop, int tokens) {
  return mainloop == Mainloop::kWarp ? std::vector{4, 8} : std::vector{ConsumersFor(tokens)};
}

// Adds the depths of ring, and the ways to finish shared tiles, that suit a division of the work.
// None of them changes a bit of the result.
void AddVariants(const SlabMatrix& w, int64_t m, TilePlan plan, const GpuLimits& limits,
                 std::vector<TilePlan>& plans) {
  for (const int stages : {2, 3, 4, 6}) {
    plan.stages = stages;
    const int resident = ResidentBlocks(plan, GeometryOf(w, m, plan), limits);
    if (resident == 0 || (plan.mainloop == Mainloop::kWarp && stages > 4)) return;
    if (plan.shares_tiles && plan.blocks > int64_t{resident} * limits.multiprocessors) return;
    plan.finishes_apart = false;
    if (!plan.shares_tiles || plan.tile_tokens <= kMostTokensFinishedInPlace) plans.push_back(plan);
    plan.finishes_apart = true;
    if (plan.shares_tiles && plan.tile_tokens > kMmaTokens) plans.push_back(plan);
  }
}

// Adds the divisions of the work that suit a shape of tile.
void AddDivisions(const SlabMatrix& w, int64_t m, TilePlan plan, const GpuLimits& limits,
                  std::vector<TilePlan>& plans) {
  const TileGeometry geometry = GeometryOf(w, m, plan);
  // Warpgroups stay on from tile to tile, so that their producer runs ahead into the next.
  const bool persistent = plan.mainloop == Mainloop::kWarpgroup;
  plan.blocks =
      persistent ? std::min<int64_t>(geometry.tiles, limits.multiprocessors) : geometry.tiles;
  AddVariants(w, m, plan, limits, plans);

  const int64_t steps = geometry.tiles * geometry.tile_steps;
  if (IsBlockSparse(w) || steps > INT32_MAX) return;
  std::set<int64_t> counts;
  // Every scheduler needs two warps, or it idles whenever its one does.
  const int least_resident = plan.workers * plan.worker_warps() < 8 ? 2 : 1;
  for (int resident = least_resident; resident <= kMaxBlocksPerMultiprocessor; ++resident) {
    const int64_t slots = std::min<int64_t>(int64_t{resident} * limits.multiprocessors, steps);
    counts.insert(slots);
    if (geometry.tiles < slots) counts.insert(slots / geometry.tiles * geometry.tiles);
  }
  counts.erase(geometry.tiles);
  plan.shares_tiles = true;
  for (const int64_t blocks : counts) {
    plan.blocks = blocks;
    AddVariants(w, m, plan, limits, plans);
  }
}

std::pair<TilePlan, double> Fastest(const SlabMatrix& w, int64_t m,
                                    const std::vector<TilePlan>& plans, const GpuLimits& limits) {
  const auto estimate = [&](const TilePlan& plan) {
    return EstimateMicroseconds(w, m, plan, limits);
  };
  const TilePlan plan = std::ranges::min(plans, {}, estimate);
  return {plan, estimate(plan)};
}

// The same division of the work for fewer tokens.
std::pair<TilePlan, double> Narrowed(const SlabMatrix& w, int64_t m, TilePlan plan,
                                     const GpuLimits& limits) {
  plan.tile_tokens = TokenCounts(plan.mainloop, w, m).front();
  std::vector<TilePlan> plans;
  AddVariants(w, m, plan, limits, plans);
  return Fastest(w, m, plans, limits);
}

}  // namespace

TileGeometry GeometryOf(const SlabMatrix& w, int64_t m, const TilePlan& plan) {
  const SlabLayout& layout = w.layout;
  const int step_slabs = plan.workers / plan.tile_panels;
  TileGeometry geometry{.token_tiles = CeilDiv(m, plan.tile_tokens),
                        .tile_steps = std::max(CeilDiv(w.slabs_per_panel, step_slabs), 1)};
  geometry.tiles = CeilDiv(w.panels(), plan.tile_panels) * geometry.token_tiles;
  if (plan.shares_tiles) {
    const int tile_bytes = plan.tile_panels * layout.rows() * plan.tile_tokens * kSumBytes;
    geometry.partial_sum_bytes = 2 * plan.blocks * tile_bytes;
  }

  const int slab_bytes = plan.workers * layout.slab_bytes();
  const int exchanged_tokens =
      std::min(plan.tile_tokens, ExchangedGroups(plan.worker_warps()) * kMmaTokens);
  const int exchange_bytes = plan.workers * layout.rows() * exchanged_tokens * kSumBytes;
  if (plan.mainloop == Mainloop::kWarp) {
    const int load_bytes = slab_bytes + step_slabs * plan.tile_tokens * TokenPitch(layout);
    geometry.threads = 32 * plan.workers;
    geometry.stage_bytes = RoundUp(std::max(load_bytes, exchange_bytes), 128);
    geometry.shared_bytes = plan.stages * geometry.stage_bytes;
  } else {
    // The pattern of the swizzle repeats after 1024 bytes, and boxes must start with it.
    geometry.threads = 32 * kGroupWarps * (plan.workers + 1);
    geometry.stage_bytes =
        RoundUp(slab_bytes + step_slabs * plan.tile_tokens * TokenBytes(layout), 1024);
    geometry.shared_bytes = plan.stages * (geometry.stage_bytes + kBarrierBytes) + exchange_bytes;
  }
  return geometry;
}

int ResidentBlocks(const TilePlan& plan, const TileGeometry& geometry, const GpuLimits& limits) {
  constexpr int kRegisters = 65536;
  constexpr int kReservedSharedBytes = 1024;
  const int by_registers =
      plan.mainloop == Mainloop::kWarp
          ? kRegisters / (geometry.threads * RoundUp(RegistersFor(plan.tile_tokens), 8))
          : 1;
  return std::min(by_registers, (limits.block_shared_bytes + kReservedSharedBytes) /
                                    (geometry.shared_bytes + kReservedSharedBytes));
}

TileArgs ArgsOf(const SlabMatrix& w, int64_t m, const TilePlan& plan) {
  const TileGeometry geometry = GeometryOf(w, m, plan);
  TileArgs args{
      .slabs = reinterpret_cast<const std::byte*>(w.words),
      .slab_bytes = w.layout.slab_bytes(),
      .panel_slabs = w.slabs_per_panel,
      .panels = static_cast<int>(w.panels()),
      .panel_shift = std::countr_zero(static_cast<unsigned>(plan.tile_panels)),
      .step_slabs = plan.workers / plan.tile_panels,
      .stages = plan.stages,
      .stage_bytes = geometry.stage_bytes,
      .tile_cells = plan.tile_panels * plan.tile_tokens / kMmaTokens,
      .has_second_plane = w.layout.param_planes == 2,
      .token_tiles = Divisor(geometry.token_tiles),
      .schedule = Schedule::Of(geometry.tiles, geometry.tile_steps, plan.blocks, plan.shares_tiles),
      .panel_starts = w.panel_starts,
      .runs = w.runs};
  if (plan.mainloop == Mainloop::kWarp) {
    args.tokens_offset = plan.workers * args.slab_bytes;
  } else {
    args.slabs_offset = args.step_slabs * plan.tile_tokens * TokenBytes(w.layout);
    args.barriers_offset = geometry.shared_bytes - plan.stages * kBarrierBytes;
  }
  for (int group = 0; group < kMaxSlabGroups; ++group) {
    args.param_offsets[group] = w.layout.ParamOffset(group * kSmallestGroup);
  }
  return args;
}

std::vector<TilePlan> CandidatePlans(Mainloop mainloop, const SlabMatrix& w, int64_t m,
                                     const GpuLimits& limits) {
  std::vector<TilePlan> plans;
  for (const int tokens : TokenCounts(mainloop, w, m)) {
    for (const int workers : WorkerCounts(mainloop, tokens)) {
      // The panels of a block-sparse matrix each need other activations, so a tile has only one.
      for (int panels = 1; panels <= (IsBlockSparse(w) ? 1 : workers); panels *= 2) {
        AddDivisions(w, m, {mainloop, tokens, panels, workers}, limits, plans);
      }
    }
  }
  return plans;
}

TilePlan PlanTiles(Mainloop mainloop, const SlabMatrix& w, int64_t m, const GpuLimits& limits) {
  if (m > kMostInvariantTokens)
    return Fastest(w, m, CandidatePlans(mainloop, w, m, limits), limits).first;
  // One division must serve them all. What fits the most tokens fits fewer, and few are commonest.
  const TilePlan division = std::ranges::min(
      CandidatePlans(mainloop, w, kMostInvariantTokens, limits), {}, [&](const TilePlan& plan) {
        return 2 * Narrowed(w, 1, plan, limits).second + 2 * Narrowed(w, 16, plan, limits).second +
               Narrowed(w, kMostInvariantTokens, plan, limits).second;
      });
  return Narrowed(w, m, division, limits).first;
}

}  // namespace quantd::cuda
