#include <algorithm>
#include <cmath>

#include "kernels/cuda/plan/cost_model.h"

namespace quantd::cuda {
namespace {

struct Step {
  double microseconds;
  double products;
  double l2_bytes;
};

// The time that the workers' own instructions take, whether they fill the multiprocessor or wait
// for themselves.
double WorkersTime(const WgmmaCosts& costs, const SlabMatrix& w, const TileLoad& load, double live,
                   const TilePlan& plan) {
  if (plan.shares_weights) {
    return Overlapped(4, {load.width / kWorkerTokens * costs.per_turn, costs.lone_turn});
  }
  const SlabLayout& layout = w.layout;
  const int fragments = layout.slab_codes() / layout.fragment_codes();
  const int words = layout.slab_codes() * layout.code_bits / 64;
  const bool keeps_totals =
      (layout.operand_bytes == 1 && ActivationTypeOf(w.scheme.preset) == ActivationType::kE4m3) ||
      layout.param_bytes == 4;
  const double per_product = layout.two_of_four ? costs.per_sparse_product : costs.per_product;
  const double multiplying = live * fragments * load.width * per_product;
  const double per_token = (keeps_totals ? costs.per_totalled_token : 0) +
                           (ScalesInputsInSpans(w.scheme) ? costs.per_scaled_token : 0);
  const double issue = costs.per_worker_step + load.width * per_token +
                       words * DecodeInstructions(w) * costs.per_decode_instruction;
  // Decoding does not hide under wgmma, even under another worker's.
  return Overlapped(4, {plan.workers * (multiplying + issue), costs.lone_worker * issue});
}

Step StepOf(const WgmmaCosts& costs, const SlabMatrix& w, const TileLoad& load,
            const TilePlan& plan) {
  const SlabLayout& layout = w.layout;
  // The share of places that have a slab.
  const double live = std::max(w.slabs_per_panel, 1) / (1.0 * w.k_slabs);
  const double needed = layout.block_sparse ? 1 - std::pow(1 - live, plan.tile_panels) : 1;
  const int x_row_bytes = plan.step_slabs() * TokenBytes(layout);
  const double w_bytes = plan.workers * live * layout.slab_bytes();
  const double x_bytes = load.tokens * x_row_bytes * needed;
  const double operand_bytes = plan.workers * live * load.width * TokenBytes(layout);
  double ahead = (plan.token_stages - 1.0) / StepParts(layout, plan.compiled_tokens());
  // Workers with different zero blocks drift apart, and hold stages of tokens for longer. Sweeps
  // show that only with 16-bit operands.
  if (layout.block_sparse && plan.tile_panels > 1 && layout.operand_bytes == 2) ahead *= 0.7;
  if (plan.has_lone_token()) ahead = plan.stages;
  if (!plan.shares_weights) ahead = std::min(ahead, (plan.stages - 0.5) / live);
  const double busy = Overlapped(
      4, {WorkersTime(costs, w, load, live, plan),
          costs.per_shared_byte * (operand_bytes + 2 * w_bytes + x_bytes),
          costs.per_fetched_byte * (w_bytes + x_bytes), costs.per_box * x_row_bytes / 128});
  const int fragments = layout.slab_codes() / layout.fragment_codes();
  return {busy + costs.shallow_ring / (ahead * ahead * ahead),
          plan.workers * live * fragments * load.width,
          w_bytes + x_bytes / (plan.pairing == Pairing::kSharesTokens ? 2 : 1)};
}

// From the last product of a tile with so many sums to its results.
double SegmentTime(const WgmmaCosts& costs, double sums, const TilePlan& plan) {
  const double remote = plan.splits > 1 ? sums * costs.per_remote_sum : 0;
  if (plan.shares_weights) return costs.per_segment + sums * costs.per_unswapped_sum + remote;
  if (!plan.exchanges()) {
    return costs.per_segment + sums * (plan.stages_y ? costs.per_staged_sum : costs.per_stored_sum);
  }
  return costs.per_segment + costs.per_exchange + remote +
         sums * (costs.per_stored_sum / plan.splits + plan.step_slabs() * costs.per_exchanged_sum);
}

}  // namespace

double EstimateWarpgroups(const SlabMatrix& w, const TileLoad& load, const TilePlan& plan,
                          int tile_steps, const GpuLimits& limits) {
  const WgmmaCosts& costs = CostsOf(limits).wgmma;
  const BlockWork work = BusiestBlock(plan, std::llround(load.tiles), tile_steps);
  const Step step = StepOf(costs, w, load, plan);
  const double all_steps = load.tiles * tile_steps;
  const double loop = Overlapped(
      16, {work.steps * step.microseconds,
           load.memory_bytes / limits.memory_bytes_per_microsecond * costs.memory_over_peak,
           all_steps * step.l2_bytes * costs.per_l2_byte,
           all_steps / limits.multiprocessors *
               (step.products * costs.per_product_at_power_limit +
                step.l2_bytes * costs.per_l2_byte_at_power_limit)});

  const double sums = plan.tile_panels * w.layout.rows() * load.tokens;
  const double total = costs.launch + loop + work.segments * SegmentTime(costs, sums, plan);
  if (plan.pairing == Pairing::kSharesTokens) return total + costs.sharing_pair;
  if (plan.splits > 1) return total + costs.splitting_cluster + plan.splits * costs.per_split;
  if (!plan.stream_k) return total;
  if (!plan.finishes_apart) {
    return total + costs.finish_in_place + costs.per_sum_in_place * work.sharers * sums;
  }
  const double slots = static_cast<double>(plan.blocks) * std::min(work.segments, 2.0);
  return total + costs.finish_apart + costs.per_sum_apart * slots * sums;
}

}  // namespace quantd::cuda
