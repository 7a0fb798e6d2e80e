// The search of the method mse, for host and GPU alike.
//
// A group's range is shrunk or stretched by each of kTrials factors, the rule is fitted to each
// result, and the range whose levels lose least stands in for the true one. A trial takes its
// sums by itself, in the order of the group's inputs. So the trials can be the lanes of a vector
// or the threads of a team, and every device chooses alike.

#pragma once

#include <cmath>

#include "formats/rules/rule.h"

namespace quantd::rules {

inline constexpr int kTrials = 16;

// Whether a search can gain anything. The error of an 8- or 16-bit float hardly depends on a scale.
QUANTD_HD constexpr bool HasSearch(Preset preset) {
  return CodeTypeOf(preset) != CodeType::kE4m3 && CodeTypeOf(preset) != CodeType::kHalf;
}

// Trial 0 is the range as it is. A negative factor also lets the scale be negative.
QUANTD_HD float TrialFactor(const Setting& setting, int trial) {
  const Scheme& scheme = setting.scheme;
  if (trial == 0) return 1;
  const auto count = static_cast<float>(trial);
  if (IsMxfp4(scheme.preset)) return trial % 2 != 0 ? 0.5F : 2;
  // The levels of e2m1 are uneven, so a block may do better with its largest weight at 4 than at 6.
  // Steps of a sixteenth reach every e4m3 scale from 1 to 2, or nearly so.
  if (IsNvfp4(scheme.preset)) return trial < 5 ? 1 - count / 20 : 1 + (count - 4) / 16;
  // The more weights share a step, the fewer of them lie near the ends.
  if (CodeBits(scheme.preset) == 8) return 1 - count * (scheme.grouped() ? 0.002F : 0.015F);
  // At 1 the largest weight is half a step beyond the last level. Stretching brings it nearer.
  const float factor = scheme.grouped() ? 1.175F - count * 0.025F : 1.04F - count * 0.04F;
  const bool may_be_negative = !setting.positive_scales && scheme.preset == Preset::kW4a16 &&
                               scheme.symmetric && scheme.sparsity == Sparsity::kDense;
  return may_be_negative ? -factor : factor;
}

// Symmetric codes reach one step further below zero than above it, and a negative scale turns that
// step to a group that reaches further above. The range asks for this by having its ends swapped.
QUANTD_HD Range TrialRange(Range range, float factor) {
  const Range scaled = {range.low * fabsf(factor), range.high * fabsf(factor)};
  if (!IsFinite(scaled.Largest())) return range;
  return factor < 0 && scaled.high > -scaled.low ? Range{scaled.high, scaled.low} : scaled;
}

// What the rule is to fit for a range of TrialRange, and then what that fit stands for.
QUANTD_HD Range Unswapped(Range tried) {
  return tried.low > tried.high ? Range{-tried.low, -tried.high} : tried;
}
QUANTD_HD GroupFit WithSign(GroupFit fit, Range tried) {
  const float sign = tried.low > tried.high ? -1 : 1;
  fit.params.scale *= sign;
  fit.encoder.step *= sign;
  return fit;
}

// How far a weight is from its level, in steps. `low` and `high` are the levels at the ends,
// counted from the one that means zero.
template <bool kE2m1>
QUANTD_HD float Miss(float steps, float low, float high) {
  const float raised = steps > low ? steps : low;
  const float within = raised < high ? raised : high;
  // Adding a number whose last place is the distance between levels lets the adder round.
  float aligner = 0x1.8p23F;
  if constexpr (kE2m1) {
    const float binade = BitsToFloat(FloatToBits(within) & 0x7F800000);
    aligner = 0x1.8p22F * (binade > 1 ? binade : 1);
  }
  return steps - ((within + aligner) - aligner);
}

// Clipping makes every group a little smaller. That error lies along the weights, so it adds up
// over a row and over the layers, where the rest averages out: by plain squares, int4 does a model
// more harm than no search at all. So that part of the error counts this many times over, besides.
inline constexpr float kShrinkPenalty = 16;
QUANTD_HD constexpr bool PenalizesShrinking(Preset preset) {
  return CodeBits(preset) == 4 && CodeTypeOf(preset) != CodeType::kE2m1;
}

// A trial's sums over a group, in steps.
struct TrialSums {
  float misses = 0;    // Of miss * miss,
  float products = 0;  // miss * weight,
  float weights = 0;   // and weight * weight.

  QUANTD_HD void Add(float steps, float miss, float importance) {
    misses += miss * miss * importance;
    products += miss * steps * importance;
    weights += steps * steps * importance;
  }
  QUANTD_HD float Penalized() const {
    return misses + kShrinkPenalty * products * (products / weights);
  }
};

// What Miss needs of an encoder of our own rule.
struct TrialLevels {
  float reciprocal_step;
  float low;
  float high;

  QUANTD_HD static TrialLevels Of(const Encoder& encoder) {
    if (encoder.rounding == Rounding::kE2m1) return {1 / encoder.step, -kE2m1Max, kE2m1Max};
    return {1 / encoder.step, encoder.low - encoder.zero, encoder.high - encoder.zero};
  }
};

// A trial's sum of squares in the steps of trial 0, which keeps it within float32's range.
QUANTD_HD float TrialCost(float squares, float reciprocal_step, float first_reciprocal_step) {
  const float ratio = first_reciprocal_step / reciprocal_step;
  return squares * ratio * ratio;
}

// The first trial with the least cost(trial). A step with no finite reciprocal costs NaN or
// infinity, which displaces nothing. Calls `cost` once for each trial, in order.
template <typename Cost>
QUANTD_HD int BestTrial(const Cost& cost) {
  int best = 0;
  float least = cost(0);
  for (int trial = 1; trial < kTrials; ++trial) {
    const float next = cost(trial);
    best = next < least ? trial : best;
    least = next < least ? next : least;
  }
  return best;
}

}  // namespace quantd::rules
