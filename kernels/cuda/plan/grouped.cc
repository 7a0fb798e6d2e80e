// The plans of a grouped GEMM. Blocks take whole tiles in turn.

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/cuda/plan/cost_model.h"

namespace quantd::cuda {
namespace {

void AddWarpPlans(const Kernel& kernel, std::vector<TilePlan>& plans) {
  for (const int tokens : {16, MostWarpTokens(kernel.keeps_totals())}) {
    for (const int workers : {4, kMostWarps}) {
      for (int panels = 1; panels <= workers; panels *= 2) {
        for (int stages = 2; stages <= 4; ++stages) {
          plans.push_back({Mainloop::kWarp, tokens, panels, workers, stages});
        }
      }
    }
  }
}

// Workers that split K need several times the activations. A narrow tile gets them in one copy.
int TokensWithSplit(const Routing& routing) {
  if (routing.tokens > kMostInvariantTokens) return kLeastGroupedTokens;
  return routing.tokens * routing.limbs <= kMmaTokens ? kMmaTokens : kWidthStep;
}

void AddWarpgroupPlans(const Kernel& kernel, const SlabMatrix& w, const Routing& routing,
                       std::vector<TilePlan>& plans) {
  const auto add = [&](TilePlan plan) {
    // A gate meets its twin in shared memory, and many tokens leave faster through it.
    plan.stages_y = !plan.exchanges() && (routing.gates || plan.tile_tokens >= kLeastStagedTokens);
    if (routing.gates && plan.tile_panels < 2) return;
    plans.push_back(plan);
    plan.pairing = Pairing::kSharesTokens;
    if (plan.tile_tokens >= 128) plans.push_back(plan);
  };
  // A variant for wider tiles is slower on narrow ones.
  const double mean = static_cast<double>(routing.rows()) / w.experts;
  for (const int tokens : {32, 64, 128, 160, 192, 256}) {
    if (tokens > 32 && CompiledTokens(tokens) > 2 * (mean + 3 * std::sqrt(mean))) break;
    if (tokens <= MostWgmmaTokens(kernel.scales_totals())) {
      const int most = MostWorkers(CompiledTokens(tokens), kernel.keeps_totals());
      if (tokens == kLeastGroupedTokens) {
        for (int panels = 1; panels < most; panels *= 2) {
          add({Mainloop::kWarpgroup, TokensWithSplit(routing), panels, most});
        }
        // Wider codes wait only for memory, which those smaller tiles share out more evenly.
        if (w.layout.code_bits > 4 && routing.tokens <= kMostInvariantTokens) break;
      }
      for (int workers = 2; workers <= most; workers *= 2) {
        add({Mainloop::kWarpgroup, tokens, workers, workers});
      }
    }
    // Experts that need several tiles waste less of the wider one.
    const bool suits_sharing = tokens == kMostSharingWorkers * kWorkerTokens ||
                               (tokens == 2 * kWorkerTokens && mean <= tokens);
    if (w.layout.swizzles_rows && suits_sharing && routing.tokens > kMostInvariantTokens) {
      add(SharingWeights(tokens));
    }
  }
}

struct Choice {
  TilePlan plan;
  double microseconds = std::numeric_limits<double>::infinity();
};

// Among those that split K by `step_slabs`, unless that is 0.
Choice Best(const Kernel& kernel, const SlabMatrix& w, const Routing& routing,
            const GpuLimits& limits, int step_slabs) {
  Choice best;
  for (const TilePlan& plan : GroupedPlans(kernel, w, routing, limits)) {
    if (step_slabs != 0 && plan.step_slabs() != step_slabs) continue;
    // Two variants that take turns push each other's code out of the caches.
    constexpr double kOtherCodeMicroseconds = 4;
    const bool has_other_code =
        routing.last_variant != 0 && routing.last_variant != plan.compiled_tokens();
    const double microseconds = EstimateMicroseconds(w, routing, plan, limits) +
                                (has_other_code ? kOtherCodeMicroseconds : 0);
    if (microseconds < best.microseconds) best = {plan, microseconds};
  }
  return best;
}

// Only how workers split K changes the bits, so one split must serve all small calls.
int InvariantSplit(const Kernel& kernel, const SlabMatrix& w, Routing routing,
                   const GpuLimits& limits) {
  return std::ranges::min({1, 2, 4, 8}, {}, [&](int step_slabs) {
    double product = 1;
    routing.last_variant = 0;
    for (const int tokens : {1, 4, 16, kMostInvariantTokens}) {
      routing.tokens = tokens;
      product *= Best(kernel, w, routing, limits, step_slabs).microseconds;
    }
    return product;
  });
}

}  // namespace

std::vector<TilePlan> GroupedPlans(const Kernel& kernel, const SlabMatrix& w,
                                   const Routing& routing, const GpuLimits& limits) {
  std::vector<TilePlan> shapes;
  if (kernel.mainloop == Mainloop::kWarp) {
    AddWarpPlans(kernel, shapes);
  } else {
    AddWarpgroupPlans(kernel, w, routing, shapes);
  }
  std::vector<TilePlan> plans;
  for (TilePlan plan : shapes) {
    plan.grouped = true;
    // Still without blocks, it gets the room for several tiles in each.
    if (plan.mainloop == Mainloop::kWarpgroup) plan = Deepened(w, routing.rows(), plan, limits);
    const TileGeometry geometry = GeometryOf(w, routing.rows(), plan);
    const int clusters = limits.multiprocessors / plan.cluster_blocks();
    plan.blocks = std::min<int64_t>(
        geometry.tiles, ResidentBlocks(plan, geometry, limits) * clusters * plan.cluster_blocks());
    if (plan.blocks > 0) plans.push_back(plan);
  }
  return plans;
}

TilePlan PlanGroupedTiles(const Kernel& kernel, const SlabMatrix& w, const Routing& routing,
                          const GpuLimits& limits) {
  const bool is_small = routing.tokens <= kMostInvariantTokens;
  return Best(kernel, w, routing, limits, is_small ? InvariantSplit(kernel, w, routing, limits) : 0)
      .plan;
}

}  // namespace quantd::cuda
