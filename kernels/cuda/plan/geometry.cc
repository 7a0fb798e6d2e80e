#include <algorithm>
#include <bit>

#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {
namespace {

constexpr int kSumBytes = 4;
constexpr int kBarrierBytes = 16;
// Of activations, which stay in L2 while the weights stream past.
constexpr int64_t kL2SwizzleBytes = 16 << 20;

int BarrierBytes(const TilePlan& plan) {
  return (plan.token_stages + plan.workers * plan.stages) * kBarrierBytes;
}

void LayOutWarps(const SlabLayout& layout, const TilePlan& plan, TileGeometry& geometry) {
  const int exchanged_tokens = std::min(plan.tile_tokens, kExchangedCells * kMmaTokens);
  const int load_bytes = plan.workers * layout.slab_bytes() +
                         plan.step_slabs() * plan.tile_tokens * TokenPitch(layout);
  geometry.threads = 32 * plan.workers;
  geometry.stage_bytes = RoundUp(
      std::max(load_bytes, plan.workers * layout.rows() * exchanged_tokens * kSumBytes), 128);
  geometry.shared_bytes = plan.stages * geometry.stage_bytes;
}

// Stages of activations and scratch come in multiples of 1024 bytes, after which the swizzle of a
// box repeats.
void LayOutGroups(const SlabLayout& layout, const TilePlan& plan, TileGeometry& geometry) {
  geometry.threads = 32 * kWarpgroupWarps * (plan.workers + 1);
  geometry.stage_bytes = plan.step_slabs() * plan.tile_tokens * TokenBytes(layout) /
                         StepParts(layout, plan.tile_tokens);
  const int exchange_bytes =
      plan.exchanges() ? plan.workers * layout.rows() * plan.tile_tokens * kSumBytes : 0;
  if (plan.stages_y) {
    geometry.scratch_bytes = plan.workers * plan.tile_tokens * kStagedBytes;
  } else if (plan.stream_k || plan.blocks < geometry.tiles) {
    geometry.scratch_bytes = exchange_bytes;  // A block with one tile exchanges in its rings.
  }
  const int bytes = plan.token_stages * geometry.stage_bytes + geometry.scratch_bytes +
                    plan.workers * plan.stages * layout.slab_bytes();
  geometry.shared_bytes = std::max(bytes, exchange_bytes) + BarrierBytes(plan);
}

int BoxTokens(int64_t m, const TilePlan& plan) {
  if (plan.pairing == Pairing::kSharesTokens) return plan.tile_tokens / 2;
  return static_cast<int>(std::min<int64_t>(m, plan.tile_tokens));
}

}  // namespace

TileGeometry GeometryOf(const SlabMatrix& w, int64_t m, const TilePlan& plan) {
  const int slabs = plan.mainloop == Mainloop::kWarp ? w.slabs_per_panel : w.k_slabs;
  TileGeometry geometry{.row_tiles = RoundUp(CeilDiv(w.panels(), plan.tile_panels),
                                             plan.pairing == Pairing::kSharesTokens ? 2 : 1),
                        .token_tiles = CeilDiv(m, plan.tile_tokens),
                        .tile_steps = std::max(CeilDiv(slabs, plan.step_slabs()), 1)};
  geometry.tiles = geometry.row_tiles * geometry.token_tiles;
  if (plan.stream_k) {
    const int tile_bytes = plan.tile_panels * w.layout.rows() * plan.tile_tokens * kSumBytes;
    geometry.partial_sum_bytes = 2 * plan.blocks * tile_bytes;
  }
  (plan.mainloop == Mainloop::kWarp ? LayOutWarps : LayOutGroups)(w.layout, plan, geometry);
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

int64_t MostSwizzleWidth(const SlabMatrix& w, const TilePlan& plan) {
  return std::max<int64_t>(kL2SwizzleBytes / plan.tile_tokens / w.k_slabs / TokenBytes(w.layout),
                           4);
}

TileArgs ArgsOf(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                const TileGeometry& geometry) {
  const bool shares_tokens = plan.pairing == Pairing::kSharesTokens;
  TileArgs args{
      .slabs = reinterpret_cast<const std::byte*>(w.words),
      .slab_bytes = w.layout.slab_bytes(),
      .panel_slabs = w.k_slabs,
      .panels = static_cast<int>(w.panels()),
      .tile_panels = plan.tile_panels,
      .panel_shift = static_cast<int>(std::bit_width(plan.tile_panels - 1U)),
      .step_slabs = plan.step_slabs(),
      .workers = plan.workers,
      .stages = plan.stages,
      .tile_cells = plan.tile_panels * plan.tile_tokens / kMmaTokens,
      .has_second_plane = w.layout.param_planes == 2,
      .order = TileOrder(geometry.row_tiles, geometry.token_tiles, MostSwizzleWidth(w, plan),
                         shares_tokens),
      .schedule = Schedule::Of(geometry.tiles, geometry.tile_steps, plan.blocks, plan.stream_k),
      .panel_starts = w.panel_starts,
      .runs = w.runs,
      .gaps = w.gaps};
  for (int group = 0; group < kMaxSlabGroups; ++group) {
    args.param_offsets[group] = w.layout.ParamOffset(group * kSmallestGroup);
  }
  if (plan.mainloop == Mainloop::kWarp) {
    args.stage_bytes = geometry.stage_bytes;
    args.tokens_offset = plan.workers * args.slab_bytes;
    return args;
  }
  const int ring_bytes = plan.token_stages * geometry.stage_bytes;
  args.slabs_offset = ring_bytes + geometry.scratch_bytes;
  args.wgmma = {.token_stages = plan.token_stages,
                .token_stage_bytes = geometry.stage_bytes,
                .box_tokens = BoxTokens(m, plan),
                .scratch_offset = geometry.scratch_bytes > 0 ? ring_bytes : 0,
                .barriers_offset = geometry.shared_bytes - BarrierBytes(plan),
                .pairing = plan.pairing,
                .stages_y = plan.stages_y,
                .live = w.live};
  return args;
}

}  // namespace quantd::cuda
