#include <algorithm>
#include <bit>

#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {
namespace {

constexpr int kSumBytes = 4;
constexpr int kBarrierBytes = 16;
// Of activations, which stay in L2 while the weights stream past.
constexpr int64_t kL2SwizzleBytes = 16 << 20;

// It shares no factor with any usual number of blocks, so that each meets tiles of all widths.
constexpr int64_t kExpertSwizzleWidth = 7;

// Weights that are read once should not push code, activations and results out of L2.
uint64_t SlabPolicy(const SlabMatrix& w, int64_t m, const TilePlan& plan) {
  // Some experts get twice the mean of rows.
  const int64_t rows = plan.grouped ? 2 * m / w.experts : m;
  return rows <= plan.tile_tokens ? kEvictFirst : kEvictNormal;
}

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
void LayOutWarpgroups(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                      TileGeometry& geometry) {
  const SlabLayout& layout = w.layout;
  const int compiled = plan.compiled_tokens();
  const int parts = StepParts(layout, compiled);
  geometry.threads = 32 * kWarpgroupWarps * (plan.workers + 1);
  // Where a stage can have several boxes, their distance is compiled in.
  geometry.stage_tokens =
      TokenBytes(layout) > parts * BoxBytes(layout) ? compiled : plan.tile_tokens;
  // The narrowest ring is the exception. Tensor cores then take the next box for its other tokens.
  if (compiled == kWidthStep && m <= kMmaTokens && BoxBytes(layout) == 128) {
    geometry.stage_tokens = kMmaTokens;
  }
  if (plan.grouped && compiled == kLeastGroupedTokens) geometry.stage_tokens = plan.tile_tokens;
  geometry.stage_bytes = plan.has_lone_token() ? LoneTokenBytes(w)
                                               : plan.step_slabs() * geometry.stage_tokens *
                                                     TokenBytes(layout) / parts;
  const int exchanged_tokens = plan.exchanges() ? plan.tile_tokens : 0;
  if (plan.shares_weights) {
    geometry.stage_bytes +=
        kSharedPanels * layout.params_offset() + (layout.param_bytes > 0 ? kStageScaleBytes : 0);
  }
  const int exchange_bytes =
      plan.tile_panels * plan.step_slabs() * layout.rows() * exchanged_tokens * kSumBytes;
  if (plan.stages_y) {
    geometry.staged_bytes =
        RoundUp(plan.tile_tokens, std::min(compiled, kLeastStagedTokens)) * kStagedBytes;
    geometry.scratch_bytes = plan.tile_panels * geometry.staged_bytes;
  } else if (plan.stream_k || plan.blocks < geometry.tiles) {
    geometry.scratch_bytes = exchange_bytes;  // A block with one tile exchanges in its rings.
  }
  const int bytes = plan.token_stages * geometry.stage_bytes + geometry.scratch_bytes +
                    plan.workers * plan.stages * layout.slab_bytes();
  geometry.shared_bytes = std::max(bytes, exchange_bytes) + BarrierBytes(plan);
}

// Those of the first tile of each block, or as near as even spacing comes.
FirstSlabs FirstSlabsOf(const SlabMatrix& w, const TilePlan& plan, const TileGeometry& geometry) {
  constexpr int64_t kBlockBytes = 32 << 10;
  if (plan.grouped || plan.stream_k || w.layout.block_sparse || w.panels() > w.gaps.panels[0]) {
    return {};
  }
  const int64_t width = std::min(geometry.token_tiles, MostSwizzleWidth(w, plan));
  const int64_t panels =
      std::min(w.panels(), CeilDiv(plan.blocks / plan.splits, width) * plan.tile_panels);
  const int64_t runs = panels * plan.splits;
  const int64_t pitch = int64_t{w.k_slabs} * w.layout.slab_bytes() / plan.splits;
  const int64_t bytes = std::min(kBlockBytes / plan.tile_panels, pitch) / 16 * 16;
  return {pitch, static_cast<uint32_t>(runs), static_cast<int>(bytes)};
}

}  // namespace

TileGeometry GeometryOf(const SlabMatrix& w, int64_t m, const TilePlan& plan) {
  const int slabs = plan.mainloop == Mainloop::kWarp ? w.slabs_per_panel : w.k_slabs;
  TileGeometry geometry{.row_tiles = RoundUp(CeilDiv(w.panels(), plan.tile_panels),
                                             plan.pairing == Pairing::kSharesTokens ? 2 : 1),
                        .token_tiles = plan.grouped
                                           ? MostExpertTiles(m, w.experts, plan.tile_tokens)
                                           : CeilDiv(m, plan.tile_tokens),
                        .tile_steps = std::max(CeilDiv(slabs, plan.step_slabs()), 1)};
  geometry.tiles = geometry.row_tiles * geometry.token_tiles;
  if (plan.stream_k) {
    const int tile_bytes = plan.tile_panels * w.layout.rows() * plan.tile_tokens * kSumBytes;
    geometry.partial_sum_bytes = 2 * plan.blocks * tile_bytes;
  }
  if (plan.mainloop == Mainloop::kWarp) {
    LayOutWarps(w.layout, plan, geometry);
  } else {
    LayOutWarpgroups(w, m, plan, geometry);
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

int64_t MostSwizzleWidth(const SlabMatrix& w, const TilePlan& plan) {
  return std::max<int64_t>(kL2SwizzleBytes / plan.tile_tokens / w.k_slabs / TokenBytes(w.layout),
                           4);
}

int WidthFor(const SlabMatrix& w, const TilePlan& plan, int64_t tokens) {
  if (plan.mainloop == Mainloop::kWarp || plan.has_lone_token()) return plan.tile_tokens;
  if (tokens >= plan.tile_tokens) return std::max(plan.tile_tokens, kWidthStep);
  if (plan.shares_weights) return RoundUp(static_cast<int>(tokens), kWorkerTokens);
  const bool sparse = w.scheme.sparsity != Sparsity::kDense;
  int width = RoundUp(static_cast<int>(tokens), kWidthStep);
  while (!HasWidth(plan.compiled_tokens(), width, sparse, plan.grouped)) width += kWidthStep;
  return width;
}

TilePlan Deepened(const SlabMatrix& w, int64_t m, TilePlan plan, const GpuLimits& limits,
                  int slab_steps) {
  constexpr int kSteps = 6;
  const int parts = StepParts(w.layout, plan.compiled_tokens());
  const auto grow = [&](int& stages, int most) {
    if (++stages <= most && ResidentBlocks(plan, GeometryOf(w, m, plan), limits) > 0) return true;
    --stages;
    return false;
  };
  plan.token_stages = plan.has_lone_token() ? 1 : 2;
  plan.stages = plan.shares_weights ? 0 : 2;
  const int most_token_stages = plan.has_lone_token() ? 1 : kSteps * parts;
  // With few tokens, more slabs than this only hold up the first activations.
  constexpr int kMostRingBytes = 100 << 10;
  const bool is_small =
      !plan.grouped && !w.layout.block_sparse && plan.tile_tokens <= kMostInvariantTokens;
  const int most_stages =
      is_small ? std::min(kMostRingBytes / plan.workers / w.layout.slab_bytes(), kSteps) : kSteps;
  while (((plan.shares_weights || plan.token_stages <= plan.stages * slab_steps * parts) &&
          grow(plan.token_stages, most_token_stages)) ||
         (!plan.shares_weights && grow(plan.stages, most_stages))) {
  }
  return plan;
}

// TMA takes three times as long to fill a row beyond x with zeros as to fetch one, and over 100
// cycles to start a copy.
TokenCopy TokenCopyFor(const SlabMatrix& w, const TilePlan& plan, const TileGeometry& geometry,
                       int tokens, int x_row_bytes) {
  // Experts seldom fill a wide tile, so its copies follow the tokens.
  if (plan.grouped && plan.tile_tokens > kWidthStep) {
    return {plan.tile_tokens == kLeastGroupedTokens ? 16 : 32};
  }
  if (plan.pairing == Pairing::kSharesTokens) return {RoundUp(CeilDiv(tokens, 2), kMmaTokens)};
  const int box_bytes = BoxBytes(w.layout);
  const int boxes = plan.step_slabs() * TokenBytes(w.layout) / box_bytes;
  const bool has_whole_boxes = x_row_bytes % box_bytes == 0 && x_row_bytes >= boxes * box_bytes;
  if (boxes > 1 && has_whole_boxes && RoundUp(tokens, kMmaTokens) == geometry.stage_tokens &&
      StepParts(w.layout, plan.compiled_tokens()) == 1) {
    return {geometry.stage_tokens, boxes};
  }
  return {tokens};
}

TileArgs ArgsOf(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                const TileGeometry& geometry) {
  const bool shares_tokens = plan.pairing == Pairing::kSharesTokens;
  TileArgs args{
      .slabs = reinterpret_cast<const std::byte*>(w.words),
      .slab_bytes = w.layout.slab_bytes(),
      .panel_slabs = w.k_slabs,
      .panels = static_cast<int>(w.panels()),
      .tile_tokens = plan.tile_tokens,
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
      .gaps = w.gaps,
      .expert_order = ExpertTileOrder(geometry.row_tiles, kExpertSwizzleWidth, shares_tokens)};
  for (int group = 0; group < kMaxSlabGroups; ++group) {
    args.param_offsets[group] = w.layout.ParamOffset(group * kSmallestGroup);
  }
  if (plan.mainloop == Mainloop::kWarp) {
    args.stage_bytes = geometry.stage_bytes;
    args.tokens_offset = plan.workers * args.slab_bytes;
    return args;
  }
  args.first_slabs = FirstSlabsOf(w, plan, geometry);
  const int ring_bytes = plan.token_stages * geometry.stage_bytes;
  args.slabs_offset = ring_bytes + geometry.scratch_bytes;
  args.wgmma = {.token_stages = plan.token_stages,
                .token_stage_bytes = geometry.stage_bytes,
                .stage_tokens = geometry.stage_tokens,
                .staged_bytes = geometry.staged_bytes,
                .splits = Divisor(plan.splits),
                .scratch_offset = geometry.scratch_bytes > 0 ? ring_bytes : 0,
                .barriers_offset = geometry.shared_bytes - BarrierBytes(plan),
                .pairing = plan.pairing,
                .stages_y = plan.stages_y,
                .slab_policy = SlabPolicy(w, m, plan),
                .live = w.live};
  return args;
}

}  // namespace quantd::cuda
