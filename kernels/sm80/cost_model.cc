#include "kernels/sm80/cost_model.h"

#include <algorithm>
#include <cmath>

namespace quantd::cuda {
namespace {

// In microseconds, fitted to `quantd_bench --sweep` on an H200.

// What one warp costs its scheduler.
constexpr double kPerMma = 0.0021;
constexpr double kPerSparseMma = 0.0034;
constexpr double kPerDecodeInstruction = 0.00045;
constexpr double kPerCopiedByte = 3.4e-5;
// The share that is added for stalls which no other warp, or no other block, fills.
constexpr double kLoneWarp = 0.46;
constexpr double kLoneBlock = 0.092;

constexpr double kPerMemoryByte = 2.2e-7;
constexpr double kMemoryLatency = 0.73;
// Until a multiprocessor's first stages have landed. Later stages are in their way.
constexpr double kPerFirstByte = 2.6e-5;
constexpr double kPerLaterStage = 0.14;

constexpr double kPerSegment = 0.94;
constexpr double kPerExchange = 0.29;
constexpr double kFinishInPlace = 1.9;
constexpr double kPerByteInPlace = 4e-5;
constexpr double kFinishApart = 1.4;
constexpr double kPerByteApart = 3.8e-7;

// For a word of eight weights, as decoders.cuh counts them.
int DecodeInstructions(const SlabMatrix& w) {
  switch (w.scheme.preset) {
    case Preset::kW4a16:
      return 13;
    case Preset::kW4a8:
      return w.scheme.group_size == kPerChannel ? 3 : 17;
    case Preset::kW4afp8:
      return w.layout.operand_bytes == 1 ? 23 : 41;
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
      return 20;
    default:
      return 0;
  }
}

// Work that overlaps takes a little longer than the longest part.
double Overlapped(double a, double b, double c) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b + c * c * c * c));
}

}  // namespace

double EstimateMicroseconds(const SlabMatrix& w, int64_t m, const WarpPlan& plan,
                            const GpuLimits& limits) {
  const SlabLayout& layout = w.layout;
  const WarpGeometry geometry = GeometryOf(w, m, plan);
  const int step_slabs = plan.warps / plan.tile_panels;
  const int tokens = static_cast<int>(std::min<int64_t>(m, plan.tile_tokens));
  const auto blocks = static_cast<double>(plan.blocks);
  const auto tiles = static_cast<double>(geometry.tiles);
  // Of the busiest multiprocessor.
  const double own_blocks = std::ceil(blocks / limits.multiprocessors);
  const double resident = std::min<double>(own_blocks, ResidentBlocks(plan, geometry, limits));
  const double waves = std::ceil(own_blocks / resident);
  const double steps = std::ceil(tiles * geometry.tile_steps / blocks);
  const double step_bytes = plan.warps * layout.slab_bytes() +
                            step_slabs * tokens * layout.slab_inputs() * layout.operand_bytes;

  const int mmas =
      layout.strips * layout.slab_codes() / layout.fragment_codes() * plan.tile_tokens / kMmaTokens;
  const int words = layout.meta_offset() / 128;
  const double warp_step = mmas * (layout.two_of_four ? kPerSparseMma : kPerMma) +
                           words * DecodeInstructions(w) * kPerDecodeInstruction +
                           step_bytes / plan.warps * kPerCopiedByte;
  const double scheduler_warps = plan.warps / 4.0;
  const double stalls =
      1 + kLoneWarp / (resident * scheduler_warps) + (resident == 1 ? kLoneBlock : 0);
  const double weight_bytes =
      static_cast<double>(w.panels()) * w.slabs_per_panel * layout.slab_bytes();
  const double loop =
      Overlapped(own_blocks * steps * scheduler_warps * warp_step * stalls,
                 weight_bytes * kPerMemoryByte, waves * steps * kMemoryLatency / (plan.stages - 1));
  const double later_stages = std::min<double>(plan.stages - 1, steps) - 1;
  const double start = resident * step_bytes * kPerFirstByte * (1 + kPerLaterStage * later_stages);

  const int64_t split = plan.blocks / geometry.tiles;
  const bool aligned = plan.blocks % geometry.tiles == 0 && geometry.tile_steps % split == 0;
  const double segments = aligned ? 1 : 1 + (steps - 1) / geometry.tile_steps;
  const int exchanges = step_slabs > 1 ? CeilDiv(tokens, kExchangedGroups * kMmaTokens) : 0;
  const double total = start + loop + waves * segments * (kPerSegment + kPerExchange * exchanges);
  if (plan.blocks == geometry.tiles) return total;

  const double tile_bytes = 4.0 * plan.tile_panels * layout.rows() * RoundUp(tokens, 2);
  if (plan.finishes_apart) {
    return total + kFinishApart + kPerByteApart * blocks * std::min(segments, 2.0) * tile_bytes;
  }
  const double sharers = std::max(blocks / tiles + (aligned ? 0 : 1), 2.0);
  return total + kFinishInPlace + kPerByteInPlace * sharers * tile_bytes;
}

}  // namespace quantd::cuda
