#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {
namespace {

// Lists the plans for one GEMM.
class Candidates {
 public:
  Candidates(const Kernel& kernel, const SlabMatrix& w, int64_t m, const GpuLimits& limits)
      : kernel_(kernel),
        w_(w),
        m_(m),
        limits_(limits),
        warps_(kernel.mainloop == Mainloop::kWarp),
        fp8_(kernel.fp8_sum_inputs > 0),
        lists_runs_(warps_ && w.layout.block_sparse) {}

  std::vector<TilePlan> All() && {
    for (const int tokens : TokenCounts()) {
      for (const int workers : WorkerCounts(tokens)) {
        // Panels that list their own inputs each need other activations, so a tile has only one.
        for (int panels = 1; panels <= (lists_runs_ ? 1 : workers); panels *= 2) {
          const TilePlan shape{kernel_.mainloop, tokens, panels, workers};
          AddWholeTiles(shape);
          AddSharedTiles(shape);
        }
      }
      // Three panels cut some matrices more evenly, and read less of x than two.
      if (!warps_ && (MostWorkersFor(tokens) > 3 || HasLowRegistersVariant(w_.layout))) {
        AddWholeTiles({kernel_.mainloop, tokens, 3, 3});
      }
    }
    return std::move(plans_);
  }

  std::vector<TilePlan> Like(TilePlan division) && {
    division.tile_tokens = TokenCounts().front();
    AddVariants(division);
    return std::move(plans_);
  }

 private:
  // The smallest tile that holds all tokens, or else the largest. Then the smaller ones that are
  // worth trying: they decode every weight again, but leave a small matrix more tiles and less to
  // add up.
  std::vector<int> TokenCounts() const {
    if (lists_runs_) return {m_ <= 16 ? 16 : 64};
    const auto [least, most] =
        warps_ ? std::pair(kMmaTokens, MostWarpTokens(fp8_ || kernel_.scales_sums ||
                                                      kernel_.has_float32_scales))
               : std::pair(16, MostWgmmaTokens(kernel_.scales_sums));
    std::vector counts = {static_cast<int>(std::bit_ceil(std::clamp<uint64_t>(m_, least, most)))};
    while (counts.back() > 32 && counts.size() < 3) counts.push_back(counts.back() / 2);
    return counts;
  }

  int MostWorkersFor(int tokens) const { return MostWorkers(tokens, fp8_); }

  std::vector<int> WorkerCounts(int tokens) const {
    if (warps_) return {4, kMostWarps};
    if (MostWorkersFor(tokens) < 4) return {2};
    return tokens == 128 ? std::vector{2, 4} : std::vector{4};
  }

  void AddWholeTiles(TilePlan plan) {
    plan.blocks = GeometryOf(w_, m_, plan).tiles;
    if (warps_) return AddVariants(plan);
    const int pairs = limits_.multiprocessors / 2;
    if (plan.blocks <= pairs && GeometryOf(w_, m_, plan).tile_steps > 1) {
      TilePlan split = plan;
      split.pairing = Pairing::kSplitsInputs;
      split.blocks *= 2;
      AddVariants(split);
    }
    // Warpgroups stay on from tile to tile, so that their producers run ahead into the next. As few
    // blocks as need no further round leave each more of the memory's bandwidth.
    for (const int size : {1, 2}) {
      if (size == 2 && (pairs == 0 || plan.tile_tokens < 64)) break;
      plan.pairing = size == 2 ? Pairing::kSharesTokens : Pairing::kNone;
      const int64_t units = GeometryOf(w_, m_, plan).tiles / size;
      const int64_t rounds = CeilDiv(units, limits_.multiprocessors / size);
      plan.blocks = size * CeilDiv(units, rounds);
      if (rounds == 1 || !NeedsItsRingsToExchange(plan)) AddVariants(plan);
    }
  }

  void AddSharedTiles(TilePlan plan) {
    const TileGeometry geometry = GeometryOf(w_, m_, plan);
    const int64_t steps = geometry.tiles * geometry.tile_steps;
    if (lists_runs_ || NeedsItsRingsToExchange(plan) || steps > INT32_MAX) return;
    std::set<int64_t> counts;
    // Every scheduler needs two warps, or it idles whenever its one does.
    const int least_resident = plan.workers * plan.worker_warps() < 8 ? 2 : 1;
    for (int resident = least_resident; resident <= kMaxBlocksPerMultiprocessor; ++resident) {
      const int64_t slots = std::min<int64_t>(int64_t{resident} * limits_.multiprocessors, steps);
      counts.insert(slots);
      if (geometry.tiles < slots) counts.insert(slots / geometry.tiles * geometry.tiles);
    }
    counts.erase(geometry.tiles);
    plan.stream_k = true;
    for (const int64_t blocks : counts) {
      plan.blocks = blocks;
      AddVariants(plan);
    }
  }

  bool NeedsItsRingsToExchange(const TilePlan& plan) const {
    return !warps_ && plan.exchanges() && plan.tile_tokens > kMostInvariantTokens;
  }

  // Adds the depths of ring, and the ways to write results, that suit a division of the work. None
  // of them changes a bit of the result.
  void AddVariants(TilePlan plan) {
    if (warps_) {
      for (plan.stages = 2; plan.stages <= 4; ++plan.stages) AddFinishes(plan);
      return;
    }
    const bool can_stage = !plan.exchanges() && plan.tile_tokens >= kLeastStagedTokens;
    for (const bool stages_y : {false, true}) {
      if (stages_y && !can_stage) break;
      plan.stages_y = stages_y;
      const TilePlan even = Deepened(plan, 1);
      AddFinishes(even);
      // Zero blocks take no stage, so the slabs' rings reach further.
      if (const TilePlan other = Deepened(plan, 3); w_.layout.block_sparse && other != even) {
        AddFinishes(other);
      }
    }
  }

  // With rings of up to kSteps steps, as far as they fit. The one that holds fewer grows first,
  // if a stage of slabs counts for `slab_steps`.
  TilePlan Deepened(TilePlan plan, int slab_steps) const {
    constexpr int kSteps = 6;
    const int parts = StepParts(w_.layout, plan.tile_tokens);
    const auto grow = [&](int& stages, int most) {
      if (++stages <= most && Resident(plan) > 0) return true;
      --stages;
      return false;
    };
    plan.stages = plan.token_stages = 2;
    while ((plan.token_stages <= plan.stages * slab_steps * parts &&
            grow(plan.token_stages, kSteps * parts)) ||
           grow(plan.stages, kSteps)) {
    }
    return plan;
  }

  void AddFinishes(TilePlan plan) {
    const int64_t slots = int64_t{Resident(plan)} * limits_.multiprocessors;
    if (slots == 0 || (plan.stream_k && plan.blocks > slots)) return;
    plan.finishes_apart = false;
    if (!plan.stream_k || plan.tile_tokens <= kMostTokensFinishedInPlace) plans_.push_back(plan);
    plan.finishes_apart = true;
    if (plan.stream_k && plan.tile_tokens > kMmaTokens) plans_.push_back(plan);
  }

  int Resident(const TilePlan& plan) const {
    return ResidentBlocks(plan, GeometryOf(w_, m_, plan), limits_);
  }

  const Kernel& kernel_;
  const SlabMatrix& w_;
  int64_t m_;
  const GpuLimits& limits_;
  bool warps_;
  bool fp8_;
  bool lists_runs_;
  std::vector<TilePlan> plans_;
};

}  // namespace

std::vector<TilePlan> CandidatePlans(const Kernel& kernel, const SlabMatrix& w, int64_t m,
                                     const GpuLimits& limits) {
  return Candidates(kernel, w, m, limits).All();
}

std::vector<TilePlan> NarrowedPlans(const Kernel& kernel, const SlabMatrix& w, int64_t m,
                                    TilePlan division, const GpuLimits& limits) {
  return Candidates(kernel, w, m, limits).Like(division);
}

}  // namespace quantd::cuda
