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
      if (!warps_ && (MostWorkersFor(tokens) > 3 ||
                      (HasLowRegistersVariant(w_.layout) && tokens == kMostWgmmaTokens))) {
        AddWholeTiles({kernel_.mainloop, tokens, 3, 3});
      }
    }
    if (w_.layout.swizzles_rows && m_ > kWorkerTokens) {
      for (int tokens = 2 * kWorkerTokens; tokens <= kMostSharingWorkers * kWorkerTokens;
           tokens += kWorkerTokens) {
        if (!IsTight(tokens, tokens - kWorkerTokens) && tokens > 2 * kWorkerTokens) continue;
        AddWholeTiles(SharingWeights(tokens));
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
  // All that there are loops for, rising.
  std::vector<int> Widths() const {
    const bool sparse = w_.scheme.sparsity != Sparsity::kDense;
    if (warps_ && kernel_.keeps_totals()) return {8, 16, 32};
    if (warps_) return sparse ? std::vector{8, 16, 32, 64} : std::vector{8, 16, 32, 48, 64};
    std::vector<int> widths;
    if (m_ == 1 && !sparse && int64_t{w_.k_slabs} * TokenBytes(w_.layout) <= kMostLoneTokenBytes) {
      widths.push_back(kLoneTokenWidth);
    }
    for (int width = kWidthStep; width <= MostWgmmaTokens(kernel_.scales_totals());
         width += kWidthStep) {
      if (HasWidth(CompiledTokens(width), width, sparse, /*grouped=*/false))
        widths.push_back(width);
    }
    return widths;
  }

  // Whether the narrower width would need more tiles.
  bool IsTight(int width, int narrower) const { return CeilDiv(m_, width) < CeilDiv(m_, narrower); }

  // The narrowest tile for each number of tiles. Those with more tiles decode every weight again,
  // but leave a small matrix more blocks and less to add up.
  std::vector<int> TokenCounts() const {
    if (lists_runs_) return {m_ <= 16 ? 16 : 64};
    const std::vector<int> widths = Widths();
    if (m_ <= kMostInvariantTokens) return {*std::ranges::lower_bound(widths, m_)};
    std::vector<int> counts;
    for (size_t i = 1; i < widths.size(); ++i) {
      if (widths[i] >= 32 && IsTight(widths[i], widths[i - 1])) counts.push_back(widths[i]);
    }
    return counts;
  }

  int MostWorkersFor(int tokens) const {
    return MostWorkers(CompiledTokens(tokens), kernel_.keeps_totals());
  }

  std::vector<int> WorkerCounts(int tokens) const {
    if (warps_) return {4, kMostWarps};
    if (MostWorkersFor(tokens) < 4) return {2};
    return tokens > kMostInvariantTokens ? std::vector{2, 4} : std::vector{4};
  }

  // A cluster lies in one group of about 16 multiprocessors, so large ones leave some unused.
  void AddSplits(TilePlan plan) {
    const TileGeometry geometry = GeometryOf(w_, m_, plan);
    plan.pairing = Pairing::kSplitsInputs;
    for (const auto& [splits, usable] : {std::pair(2, 1.0), {3, 0.87}, {4, 0.91}, {6, 0.73}}) {
      plan.splits = splits;
      plan.blocks = splits * geometry.tiles;
      if (static_cast<double>(plan.blocks) > usable * limits_.multiprocessors ||
          geometry.tile_steps < splits || (plan.shares_weights && splits > 2)) {
        break;
      }
      AddVariants(plan);
    }
  }

  void AddWholeTiles(TilePlan plan) {
    plan.blocks = GeometryOf(w_, m_, plan).tiles;
    if (warps_) return AddVariants(plan);
    const int pairs = limits_.multiprocessors / 2;
    AddSplits(plan);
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
      // With zero blocks, long runs were slower in every sweep, and by more than the model
      // foresees.
      if (!warps_ && w_.layout.block_sparse && blocks < geometry.tiles) continue;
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
    const bool can_stage = !plan.exchanges() && plan.compiled_tokens() >= kLeastStagedTokens;
    if (plan.shares_weights) {  // Its other way to y is slow.
      plan.stages_y = true;
      return AddFinishes(Deepened(w_, m_, plan, limits_));
    }
    for (const bool stages_y : {false, true}) {
      if (stages_y && !can_stage) break;
      plan.stages_y = stages_y;
      const TilePlan even = Deepened(w_, m_, plan, limits_);
      AddFinishes(even);
      // Zero blocks take no stage, so the slabs' rings reach further.
      if (const TilePlan other = Deepened(w_, m_, plan, limits_, 3);
          w_.layout.block_sparse && other != even) {
        AddFinishes(other);
      }
    }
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
