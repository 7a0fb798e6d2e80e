#include <algorithm>
#include <cmath>

#include "kernels/cuda/plan/cost_model.h"

namespace quantd::cuda {
namespace {

double SlabCost(const SlabMatrix& w, int tile_tokens, const WarpCosts& costs) {
  const SlabLayout& layout = w.layout;
  const int fragments = layout.strips * layout.slab_codes() / layout.fragment_codes();
  const int groups = tile_tokens / kMmaTokens;
  const int words = layout.meta_offset() / 128;
  return fragments * groups * (layout.two_of_four ? costs.per_sparse_mma : costs.per_mma) +
         words * DecodeInstructions(w) * costs.per_decode_instruction;
}

}  // namespace

double EstimateWarps(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                     const GpuLimits& limits) {
  const WarpCosts& costs = CostsOf(limits).warp;
  const SlabLayout& layout = w.layout;
  const TileGeometry geometry = GeometryOf(w, m, plan);
  const int step_slabs = plan.step_slabs();
  const int tokens = static_cast<int>(std::min<int64_t>(m, plan.tile_tokens));
  const double step_bytes =
      plan.workers * layout.slab_bytes() + step_slabs * tokens * TokenBytes(layout);
  const double tile_bytes = 4.0 * plan.tile_panels * layout.rows() * RoundUp(tokens, 2);

  const auto blocks = static_cast<double>(plan.blocks);
  const auto [steps, segments, sharers] = BusiestBlock(plan, geometry.tiles, geometry.tile_steps);
  // Of the busiest multiprocessor.
  const double own_blocks = std::ceil(blocks / limits.multiprocessors);
  const double resident = std::min<double>(own_blocks, ResidentBlocks(plan, geometry, limits));
  const double waves = std::ceil(own_blocks / resident);

  const double step =
      (plan.workers * SlabCost(w, plan.tile_tokens, costs) + step_bytes * costs.per_copied_byte) /
      4;
  const double stalls =
      1 + costs.lone_warp * 4 / (resident * plan.workers) + (resident == 1 ? costs.lone_block : 0);
  const double weight_bytes =
      static_cast<double>(w.panels()) * w.slabs_per_panel * layout.slab_bytes();
  const double loop =
      Overlapped(4, {own_blocks * steps * step * stalls,
                     weight_bytes / limits.memory_bytes_per_microsecond * costs.memory_over_peak,
                     waves * steps * costs.memory_latency / (plan.stages - 1)});
  const double later_stages = std::min<double>(plan.stages - 1, steps) - 1;
  const double start =
      resident * step_bytes * costs.per_first_byte * (1 + costs.per_later_stage * later_stages);
  const int exchanges = step_slabs > 1 ? CeilDiv(tokens, kExchangedCells * kMmaTokens) : 0;
  const double segment =
      costs.per_segment + costs.per_exchange * exchanges + costs.per_finished_byte * tile_bytes;
  const double total = start + loop + waves * segments * segment;

  if (!plan.stream_k) return total;
  if (plan.finishes_apart) {
    return total + costs.finish_apart +
           costs.per_byte_apart * blocks * std::min(segments, 2.0) * tile_bytes;
  }
  return total + costs.finish_in_place + costs.per_byte_in_place * sharers * tile_bytes;
}

}  // namespace quantd::cuda
