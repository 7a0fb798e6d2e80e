#include <algorithm>
#include <cmath>

#include "kernels/cuda/plan/cost_model.h"

namespace quantd::cuda {
namespace {

// In microseconds, fitted to `quantd_bench --sweep` on an H100.
// A worker's step. A product is one fragment by one token.
constexpr double kPerProduct = 0.00018;
constexpr double kPerDecodeInstruction = 0.00055;
constexpr double kPerTotalledToken = 4.4e-05;
constexpr double kPerWorkerStep = 0.062;
constexpr double kLoneWorker = 3.7;  // How much slower it issues than a full scheduler.
// A block's step.
constexpr double kPerSharedByte = 3e-06;
constexpr double kPerFetchedByte = 8.8e-06;
constexpr double kPerBox = 0.069;
constexpr double kShallowRing = 0.15;
// The whole GPU, which lowers its clock when all tensor cores are busy.
constexpr double kPerL2Byte = 9.6e-08;
constexpr double kPerMemoryByte = 3.7e-07;
constexpr double kPerProductAtPowerLimit = 0.00034;
// Around the loop.
constexpr double kLaunch = 2.2;
constexpr double kPerSegment = 0.5;
constexpr double kPerStoredSum = 0.0001;
constexpr double kPerStagedSum = 8.8e-05;
constexpr double kPerExchangedSum = 0.00014;
constexpr double kSplitPair = 0.62;
constexpr double kSharingPair = 0.97;
constexpr double kFinishInPlace = 2.8;
constexpr double kPerSumInPlace = 4.6e-05;
constexpr double kFinishApart = 2;
constexpr double kPerSumApart = 1.7e-06;

constexpr double kUsableL2Bytes = 24e6;

struct Step {
  double microseconds;
  double products;
  double l2_bytes;
};

// `live` is the share of places that have a slab.
Step StepOf(const SlabMatrix& w, int tokens, double live, const TilePlan& plan) {
  const SlabLayout& layout = w.layout;
  const int fragments = layout.slab_codes() / layout.fragment_codes();
  const int words = layout.slab_codes() * layout.code_bits / 64;
  const bool keeps_totals = ActivationTypeOf(w.scheme.preset) == ActivationType::kE4m3;
  const double products = live * fragments * plan.tile_tokens;
  const double issue = kPerWorkerStep + words * DecodeInstructions(w) * kPerDecodeInstruction +
                       (keeps_totals ? plan.tile_tokens * kPerTotalledToken : 0);

  const int x_row_bytes = plan.step_slabs() * TokenBytes(layout);
  const double w_bytes = plan.workers * live * layout.slab_bytes();
  const double x_bytes = tokens * x_row_bytes * (1 - std::pow(1 - live, plan.tile_panels));
  const double operand_bytes = plan.workers * live * plan.tile_tokens * TokenBytes(layout);
  const double steps_ahead = std::min(
      (plan.stages - 0.5) / live, (plan.token_stages - 1.0) / StepParts(layout, plan.tile_tokens));
  // Decoding does not hide under wgmma, even under another worker's.
  const double busy =
      Overlapped(4, {plan.workers * (products * kPerProduct + issue),
                     products * kPerProduct + kLoneWorker * issue,
                     kPerSharedByte * (operand_bytes + 2 * w_bytes + x_bytes),
                     kPerFetchedByte * (w_bytes + x_bytes), kPerBox * x_row_bytes / 128});
  return {busy + kShallowRing / std::pow(steps_ahead, 3), plan.workers * products,
          w_bytes + x_bytes / (plan.pairing == Pairing::kSharesTokens ? 2 : 1)};
}

double MemoryBytes(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                   const TileGeometry& geometry) {
  const double w_bytes =
      static_cast<double>(w.panels()) * w.slabs_per_panel * w.layout.slab_bytes();
  const double x_bytes = static_cast<double>(m) * w.k_slabs * TokenBytes(w.layout);
  // Blocks that take equal runs of steps are far apart, and share little through L2.
  const bool apart = plan.stream_k && geometry.tiles > plan.blocks;
  const int64_t w_passes = apart && w_bytes + x_bytes > kUsableL2Bytes
                               ? geometry.token_tiles
                               : CeilDiv(geometry.token_tiles, MostSwizzleWidth(w, plan));
  const int64_t x_passes = apart && x_bytes > kUsableL2Bytes ? 1 + geometry.row_tiles / 2 : 1;
  return w_bytes * static_cast<double>(w_passes) + x_bytes * static_cast<double>(x_passes);
}

}  // namespace

double EstimateGroups(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                      const GpuLimits& limits) {
  const TileGeometry geometry = GeometryOf(w, m, plan);
  const BlockWork work = BusiestBlock(plan, geometry);
  const int tokens = static_cast<int>(std::min<int64_t>(m, plan.tile_tokens));
  const Step step = StepOf(w, tokens, std::max(w.slabs_per_panel, 1) / (1.0 * w.k_slabs), plan);
  const double all_steps = static_cast<double>(geometry.tiles) * geometry.tile_steps;
  const double loop = Overlapped(
      16, {work.steps * step.microseconds, MemoryBytes(w, m, plan, geometry) * kPerMemoryByte,
           all_steps * step.l2_bytes * kPerL2Byte,
           all_steps / limits.multiprocessors * step.products * kPerProductAtPowerLimit});

  const double sums = plan.tile_panels * w.layout.rows() * tokens;
  const double segment = kPerSegment + sums * (plan.stages_y ? kPerStagedSum : kPerStoredSum) +
                         (plan.exchanges() ? sums * plan.step_slabs() * kPerExchangedSum : 0);
  const double total = kLaunch + loop + work.segments * segment;
  if (plan.pairing != Pairing::kNone) {
    return total + (plan.pairing == Pairing::kSplitsInputs ? kSplitPair : kSharingPair);
  }
  if (!plan.stream_k) return total;
  if (!plan.finishes_apart) return total + kFinishInPlace + kPerSumInPlace * work.sharers * sums;
  return total + kFinishApart +
         kPerSumApart * static_cast<double>(plan.blocks) * std::min(work.segments, 2.0) * sums;
}

}  // namespace quantd::cuda
