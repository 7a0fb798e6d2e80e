#include <algorithm>
#include <array>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_search.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

using rules::kTrials;
using ByTrial = std::array<float, kTrials>;

struct Trials {
  ByTrial reciprocal_steps;
  ByTrial lows;
  ByTrial highs;
};

// As RoundingJob::Trial, for every trial.
template <typename Rule, DType kScaleType>
HWY_FLATTEN Trials FitTrials(rules::Setting setting, rules::Range range, const ByTrial& factors) {
  setting.scale_type = kScaleType;
  Trials trials;
#pragma GCC unroll 1  // Unrolled, it would not be vectorized.
  for (int i = 0; i < kTrials; ++i) {
    const rules::Range tried = rules::TrialRange(range, factors[i]);
    const rules::GroupFit fit =
        Rule::Fit(setting, rules::Unswapped(tried), Rule::ChannelScaleFor(setting, tried));
    const rules::TrialLevels levels = rules::TrialLevels::Of(rules::WithSign(fit, tried).encoder);
    trials.reciprocal_steps[i] = levels.reciprocal_step;
    trials.lows[i] = levels.low;
    trials.highs[i] = levels.high;
  }
  return trials;
}

auto TrialFitter(const rules::Setting& setting) {
  using enum DType;
  using enum Preset;
  if (setting.scheme.preset == kW4a8) return FitTrials<rules::OwnW4a8, kFloat16>;
  if (setting.scheme.preset == kW4afp8) return FitTrials<rules::OwnW4afp8, kFloat16>;
  if (setting.scale_type == kE4m3) return FitTrials<rules::OwnNvfp4, kE4m3>;
  if (setting.scale_type == kUInt8) return FitTrials<rules::OwnMxfp4, kUInt8>;
  if (setting.scale_type == kFloat16) return FitTrials<rules::OwnInteger, kFloat16>;
  if (setting.scale_type == kBFloat16) return FitTrials<rules::OwnInteger, kBFloat16>;
  return FitTrials<rules::OwnInteger, kFloat32>;
}

// As RoundingJob::TrialSquares, with a trial in each lane.
template <bool kE2m1, bool kPenalizes>
ByTrial SumSquares(const Trials& trials, const float* values, const float* importance,
                   int64_t begin, int64_t end) {
  const Floats d;
  ByTrial squares;
  for (int64_t first = 0; first < kTrials; first += kLanes) {
    const Vec reciprocal_steps = hn::LoadU(d, &trials.reciprocal_steps[first]);
    const Vec lows = hn::LoadU(d, &trials.lows[first]);
    const Vec highs = hn::LoadU(d, &trials.highs[first]);
    Vec sums = hn::Zero(d);
    Vec products = hn::Zero(d);
    Vec weights = hn::Zero(d);
    for (int64_t i = begin; i < end; ++i) {
      const Vec steps = hn::Mul(hn::Set(d, values[i]), reciprocal_steps);
      const Vec within = hn::Min(hn::Max(steps, lows), highs);
      Vec aligners = hn::Set(d, 0x1.8p23F);
      if constexpr (kE2m1) {
        const Vec binades = hn::Max(hn::And(within, hn::Inf(d)), hn::Set(d, 1));
        aligners = hn::Mul(hn::Set(d, 0x1.8p22F), binades);
      }
      const Vec misses = hn::Sub(steps, hn::Sub(hn::Add(within, aligners), aligners));
      const auto add = [&](Vec& sum, Vec term) HWY_ATTR {
        sum = hn::Add(sum, importance == nullptr ? term : hn::Mul(term, hn::Set(d, importance[i])));
      };
      add(sums, hn::Mul(misses, misses));
      if constexpr (kPenalizes) {
        add(products, hn::Mul(misses, steps));
        add(weights, hn::Mul(steps, steps));
      }
    }
    if constexpr (kPenalizes) {
      const Vec scaled = hn::Mul(hn::Set(d, rules::kShrinkPenalty), products);
      sums = hn::Add(sums, hn::Mul(scaled, hn::Div(products, weights)));
    }
    hn::StoreU(sums, d, &squares[first]);
  }
  return squares;
}

void SearchGroups(const RoundingJob& job, const float* values, const float* importance,
                  const int32_t* starts, std::span<rules::Range> ranges) {
  const Scheme& scheme = job.setting.scheme;
  const auto fit = TrialFitter(job.setting);
  const auto sum = CodeTypeOf(scheme.preset) == CodeType::kE2m1 ? SumSquares<true, false>
                   : rules::PenalizesShrinking(scheme.preset)   ? SumSquares<false, true>
                                                                : SumSquares<false, false>;
  ByTrial factors;
  for (int i = 0; i < kTrials; ++i) factors[i] = rules::TrialFactor(job.setting, i);
  for (size_t group = 0; group < ranges.size(); ++group) {
    const Trials trials = fit(job.setting, ranges[group], factors);
    ByTrial costs = sum(trials, values, importance, starts[group], starts[group + 1]);
#pragma GCC unroll 1
    for (int i = 0; i < kTrials; ++i) {
      costs[i] = rules::TrialCost(costs[i], trials.reciprocal_steps[i], trials.reciprocal_steps[0]);
    }
    const int best = rules::BestTrial([&](int i) { return costs[i]; });
    ranges[group] = rules::TrialRange(ranges[group], factors[best]);
  }
}

// Also where the instruction set has no such instruction, so that all give the same bits.
HWY_INLINE Vec FusedMulAdd(Vec a, float b, Vec sums) {
  const Floats d;
  if constexpr (HWY_NATIVE_FMA) return hn::MulAdd(a, hn::Set(d, b), sums);
  std::array<float, kLanes> factors;
  std::array<float, kLanes> lanes;
  hn::StoreU(a, d, factors.data());
  hn::StoreU(sums, d, lanes.data());
  for (int i = 0; i < kLanes; ++i) lanes[i] = fmaf(factors[i], b, lanes[i]);
  return hn::LoadU(d, lanes.data());
}

void AddProduct(const Square& a, const Square& b, Square& sums) {
  const Floats d;
  // A tile's sums stay in registers, of which AVX-512 has 32 and narrower x86 sets 16.
  constexpr int kVectors = 3;
  constexpr int kColumns = kLanes == kMaxLanes ? 8 : 4;
  for (int64_t r = 0; r < kSquareSide; r += kVectors * kLanes) {
    for (int j = 0; j < kSquareSide; j += kColumns) {
      const auto place = [&](int t) { return &sums[j + t / kVectors][r + t % kVectors * kLanes]; };
      Vec tile[kColumns * kVectors];
#pragma GCC unroll 24
      for (int t = 0; t < kColumns * kVectors; ++t) tile[t] = hn::Load(d, place(t));
      for (int i = 0; i < kSquareSide; ++i) {
#pragma GCC unroll 24
        for (int t = 0; t < kColumns * kVectors; ++t) {
          tile[t] = FusedMulAdd(hn::Load(d, &a[i][r + t % kVectors * kLanes]),
                                b[i][j + t / kVectors], tile[t]);
        }
      }
#pragma GCC unroll 24
      for (int t = 0; t < kColumns * kVectors; ++t) hn::Store(tile[t], d, place(t));
    }
  }
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(SearchGroups);
void SearchGroups(const RoundingJob& job, const float* values, const float* importance,
                  const int32_t* starts, std::span<rules::Range> ranges) {
  HWY_DYNAMIC_DISPATCH(SearchGroups)(job, values, importance, starts, ranges);
}

HWY_EXPORT(AddProduct);
void AddProduct(const Square& a, const Square& b, Square& sums) {
  HWY_DYNAMIC_DISPATCH(AddProduct)(a, b, sums);
}

}  // namespace quantd::cpu
#endif
