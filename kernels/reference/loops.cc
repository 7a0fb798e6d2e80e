#include "kernels/reference/loops.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/reference/gemm.h"

namespace quantd::reference {
namespace {

rules::Range Search(const RoundingJob& job, int64_t n, int64_t group, rules::Range range) {
  const float first_reciprocal_step = job.Trial(range, 0).reciprocal_step;
  const int best = rules::BestTrial([&](int trial) {
    const rules::TrialLevels levels = job.Trial(range, trial);
    return rules::TrialCost(job.TrialSquares(n, group, levels), levels.reciprocal_step,
                            first_reciprocal_step);
  });
  return rules::TrialRange(range, rules::TrialFactor(job.setting, best));
}

std::vector<rules::Encoder> FitRow(const RoundingJob& job, int64_t n) {
  std::vector<rules::Range> ranges(job.groups());
  std::vector<bool> seen(job.groups());
  for (int64_t k = 0; k < job.k; ++k) {
    const int64_t group = GroupOf(job.View(), k);
    const float weight = job.Kept(n, k);
    rules::Range& range = ranges[group];
    range.low = seen[group] ? std::min(range.low, weight) : weight;
    range.high = seen[group] ? std::max(range.high, weight) : weight;
    seen[group] = true;
  }
  for (int64_t group = 0; job.searches && group < job.groups(); ++group) {
    ranges[group] = Search(job, n, group, ranges[group]);
  }
  float channel_scale = 0;
  for (const rules::Range range : ranges) {
    channel_scale = std::max(channel_scale, job.ChannelScaleFor(range));
  }
  std::vector<rules::Encoder> encoders(job.groups());
  for (int64_t group = 0; group < job.groups(); ++group) {
    encoders[group] = job.FitGroup(n, group, ranges[group], channel_scale);
  }
  return encoders;
}

}  // namespace

void Round(const RoundingJob& job) {
  const QuantizedView w = job.View();
  for (int64_t n = 0; n < job.n; ++n) {
    const std::vector<rules::Encoder> encoders = FitRow(job, n);
    const auto code = [&](int64_t k) {
      return k < job.k ? job.Code(encoders[GroupOf(w, k)], job.Kept(n, k)) : 0;
    };
    for (int64_t k = 0; k < job.k; k += 2) job.StorePair(n, k, code(k), code(k + 1));
    std::array<RowLoss, kLossLanes> lanes;
    for (int64_t first = 0; first < job.k; first += kPieceSize) {
      PieceLoss piece;
      for (int64_t k = first; k < std::min(first + kPieceSize, job.k); ++k) {
        const float weight = EffectiveWeight(w, n, CodeAt(w, n, k), ParamsOf(w, n, GroupOf(w, k)));
        piece.Add(job.Source(n, k), job.Kept(n, k), weight, job.loss_unit);
      }
      lanes[first / kPieceSize % kLossLanes].Add(piece);
    }
    job.losses[n] = FoldLanes(lanes.data());
  }
}

void Dequantize(const QuantizedView& w, Tensor& out) {
  for (int64_t n = 0; n < w.n; ++n) {
    for (int64_t k = 0; k < w.k; ++k) {
      StoreFloat(out.dtype(), out.mutable_data(), n * w.k + k, DequantizedAt(w, n, k));
    }
  }
}

void Gemm(const QuantizedView& w, const GemmCall& call, Tensor& y) {
  const Activations x = QuantizeActivations(call);
  for (int64_t n = 0; n < w.n; ++n) {
    const WeightRow row(w, n);
    for (int64_t m = 0; m < call.m(); ++m) {
      const double exact = GemmElement(call, x, m, row).value;
      StoreFloat(y.dtype(), y.mutable_data(), m * w.n + n, static_cast<float>(exact));
    }
  }
}

}  // namespace quantd::reference
