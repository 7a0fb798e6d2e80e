#include "kernels/cuda/plan/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/plan/cost_model.h"

namespace quantd::cuda {
namespace {

// Chooses among the plans for one weight.
struct Chooser {
  const Kernel& kernel;
  const SlabMatrix& w;
  const GpuLimits& limits;

  // A row that is no candidate, as on a slice of the GPU that it was tuned on, is passed over.
  std::optional<TilePlan> Tuned(int64_t m, const std::vector<TilePlan>& plans) const {
    for (const TunedPlan& row : limits.tuned) {
      if (row.panels != w.panels() || row.k_slabs != w.k_slabs || row.tokens != TokenClass(m) ||
          row.slab_bytes != w.layout.slab_bytes() || row.kernel != kernel.name) {
        continue;
      }
      const auto match = std::ranges::find_if(plans, [&row](TilePlan plan) {
        if (!plan.stream_k) plan.blocks = row.plan.blocks;  // They follow from M.
        return plan == row.plan;
      });
      if (match != plans.end()) return *match;
    }
    return std::nullopt;
  }

  double Estimate(int64_t m, const TilePlan& plan) const {
    return EstimateMicroseconds(w, m, plan, limits);
  }

  TilePlan Best(int64_t m, const std::vector<TilePlan>& plans) const {
    if (const std::optional<TilePlan> tuned = Tuned(m, plans)) return *tuned;
    return std::ranges::min(plans, {}, [&](const TilePlan& plan) { return Estimate(m, plan); });
  }

  TilePlan Narrowed(int64_t m, const TilePlan& division) const {
    return Best(m, NarrowedPlans(kernel, w, m, division, limits));
  }

  // One must serve all small M. What fits the most tokens fits fewer, and few are commonest.
  TilePlan InvariantDivision() const {
    const std::vector<TilePlan> plans = CandidatePlans(kernel, w, kMostInvariantTokens, limits);
    if (const std::optional<TilePlan> tuned = Tuned(kMostInvariantTokens, plans)) return *tuned;
    return std::ranges::min(plans, {}, [this](const TilePlan& plan) {
      const auto at = [&](int64_t m) { return Estimate(m, Narrowed(m, plan)); };
      return 2 * at(1) + 2 * at(16) + at(kMostInvariantTokens);
    });
  }
};

}  // namespace

std::span<const TunedPlan> TunedPlansOf(std::string_view gpu) {
  using enum Mainloop;
  using enum Pairing;
  static const std::vector<TunedPlan> rows = {
#include "kernels/cuda/plan/tuned_plans.inc"
  };
  return std::ranges::equal_range(rows, gpu, {}, &TunedPlan::gpu);
}

std::string Describe(const TilePlan& plan) {
  const std::array<std::string, 3> pairings = {"", ", pairs share x",
                                               absl::StrCat(", K split by ", plan.splits)};
  return absl::StrCat(plan.tile_tokens, " tokens, ", plan.tile_panels, " panels, ", plan.workers,
                      " workers, ", plan.stages, "+", plan.token_stages, " stages, ", plan.blocks,
                      " blocks", pairings.at(static_cast<size_t>(plan.pairing)),
                      plan.stream_k ? ", stream-K" : "",
                      plan.finishes_apart ? " finished apart" : "", plan.stages_y ? ", staged" : "",
                      plan.shares_weights ? ", shared weights" : "");
}

int64_t TokenClass(int64_t m) {
  if (m > kMostInvariantTokens) return RoundUp(m, kWidthStep);
  if (m == 1) return 1;
  return static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(m, kMmaTokens)));
}

TilePlan PlanTiles(const Kernel& kernel, const SlabMatrix& w, int64_t m, const GpuLimits& limits) {
  const Chooser chooser{kernel, w, limits};
  if (m > kMostInvariantTokens) return chooser.Best(m, CandidatePlans(kernel, w, m, limits));
  return chooser.Narrowed(m, chooser.InvariantDivision());
}

}  // namespace quantd::cuda
