// The steps of GPTQ that the host and the GPU take alike. kernels/cpu/feedback.h explains the
// method.

#pragma once

#include <array>
#include <cstdint>

#include "ops/quantize_job.h"

namespace quantd {

// Sums are taken square by square, so their side settles the bits. Three squares fit a CPU's
// first-level cache, and a row is three of its widest vectors.
inline constexpr int kSquareSide = 48;
struct alignas(64) Square : std::array<std::array<float, kSquareSide>, kSquareSide> {};

// Where a square lies in a lower triangle of squares. With `column` 0, the size of `row` rows.
QUANTD_HD constexpr int64_t TriangleIndex(int64_t row, int64_t column) {
  return row * (row + 1) / 2 + column;
}

// The Hessian's entry for two places, times `unit`, less what earlier columns of L have `explained`
// of it. It calls load() for that entry, unless a place is padding, which is apart from all others.
template <typename Load>
QUANTD_HD float Unexplained(int64_t k, int64_t lower, int64_t upper, double unit, float explained,
                            const Load& load) {
  double entry = lower == upper ? 1 : 0;
  if (lower < k && upper < k) entry = unit * load();
  return static_cast<float>(entry - explained);
}

// No pivot of a damped X^T X is below the damping, so one far below it is made of rounding errors.
QUANTD_HD bool IsSoundPivot(float pivot, double damping) {
  constexpr double kLeastShare = 0.25;
  return IsFinite(pivot) && pivot > kLeastShare * damping;
}

struct MovedWeight {
  uint32_t code;
  float error;  // The source, less what the code decodes to.
};

// Rounds a weight that earlier errors have moved by `move`. `kept` is the weight after pruning, and
// `w` the job's view.
QUANTD_HD MovedWeight RoundMoved(const RoundingJob& job, const QuantizedView& w, int64_t row,
                                 int64_t input, float kept, float move,
                                 const rules::GroupFit& fit) {
  const bool sparse = job.setting.scheme.sparsity != Sparsity::kDense;
  const float source = sparse ? job.Source(row, input) : kept;
  const float moved = source + move;
  // What was pruned stays so, and later inputs make up for it.
  const bool stays = (sparse && kept == 0) || !IsFinite(moved);
  const uint32_t code = job.Code(fit.encoder, stays ? kept : moved);
  return {code, source - Dequantized(w, row, code, fit.params)};
}

}  // namespace quantd
