#include <algorithm>
#include <array>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_round.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

HWY_FLATTEN void PruneToTwoOfFour(const float* HWY_RESTRICT values, int64_t count,
                                  float* HWY_RESTRICT kept) {
  for (int64_t quad = 0; quad < count / 4; ++quad) {
    const float* four = values + 4 * quad;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      // A mask, where a choice would become a branch that no predictor can learn.
      const uint32_t mask = -static_cast<uint32_t>(rules::KeptOfFour(four, i));
      kept[4 * quad + i] = BitsToFloat(FloatToBits(four[i]) & mask);
    }
  }
}

void MeasureGroups(const float* values, const int32_t* starts, std::span<rules::Range> ranges) {
  const Floats d;
  for (size_t group = 0; group < ranges.size(); ++group) {
    const int64_t end = starts[group + 1];
    int64_t i = starts[group];
    const auto first = hn::Set(d, i < end ? values[i] : 0);
    auto low = first;
    auto high = first;
    for (; i < end; i += kLanes) {
      const auto next =
          i + kLanes <= end ? hn::LoadU(d, values + i) : hn::LoadNOr(first, d, values + i, end - i);
      low = hn::Min(low, next);
      high = hn::Max(high, next);
    }
    ranges[group] = {hn::ReduceMin(d, low), hn::ReduceMax(d, high)};
  }
}

template <DType kScaleType>
HWY_FLATTEN void FitOwnIntegersAs(RoundingJob job, int64_t row,
                                  std::span<const rules::Range> ranges,
                                  std::span<rules::Encoder> encoders) {
  job.setting.scale_type = kScaleType;
  const int64_t groups = std::ssize(ranges);
  for (int64_t first = 0; first < groups; first += kMaxLanes) {
    const int64_t count = std::min(kMaxLanes, groups - first);
    // An array for each field, so that a group can be a lane.
    std::array<float, kMaxLanes> lows{};
    std::array<float, kMaxLanes> highs{};
    std::array<float, kMaxLanes> scales;
    std::array<float, kMaxLanes> steps;
    std::array<float, kMaxLanes> zeros;
    for (int64_t i = 0; i < count; ++i) {
      lows[i] = ranges[first + i].low;
      highs[i] = ranges[first + i].high;
    }
#pragma GCC unroll 1  // Unrolled, it would not be vectorized.
    for (int i = 0; i < kMaxLanes; ++i) {
      const rules::Range range = {lows[i], highs[i]};
      const rules::GroupFit fit =
          rules::WithSign(rules::OwnInteger::Fit(job.setting, rules::Unswapped(range), 0), range);
      scales[i] = fit.params.scale;
      steps[i] = fit.encoder.step;
      zeros[i] = fit.encoder.zero;
      lows[i] = fit.encoder.low;
      highs[i] = fit.encoder.high;
    }
    for (int64_t i = 0; i < count; ++i) {
      job.StoreParams(row * groups + first + i, {.scale = scales[i], .zero = zeros[i]});
      encoders[first + i] = {.step = steps[i], .zero = zeros[i], .low = lows[i], .high = highs[i]};
    }
  }
}

void FitOwnIntegers(const RoundingJob& job, int64_t row, std::span<const rules::Range> ranges,
                    std::span<rules::Encoder> encoders) {
  using enum DType;
  const DType type = job.setting.scale_type;
  if (type == kFloat16) return FitOwnIntegersAs<kFloat16>(job, row, ranges, encoders);
  if (type == kBFloat16) return FitOwnIntegersAs<kBFloat16>(job, row, ranges, encoders);
  FitOwnIntegersAs<kFloat32>(job, row, ranges, encoders);
}

template <rules::Rounding kRounding, DType kPrecision>
bool EncodeIf(rules::Encoder encoder, const float* HWY_RESTRICT values, int64_t count,
              int32_t* HWY_RESTRICT codes) {
  if (encoder.rounding != kRounding || encoder.precision != kPrecision) return false;
  encoder.rounding = kRounding;
  encoder.precision = kPrecision;
  for (int64_t i = 0; i < count; ++i) codes[i] = encoder.Code(values[i]);
  return true;
}

HWY_FLATTEN void EncodeGroups(const float* values, const int32_t* starts,
                              std::span<const rules::Encoder> encoders, int32_t* codes) {
  using DType::kBFloat16, DType::kFloat16, DType::kFloat32;
  using enum rules::Rounding;
  for (size_t group = 0; group < encoders.size(); ++group) {
    const rules::Encoder& encoder = encoders[group];
    const float* in = values + starts[group];
    int32_t* out = codes + starts[group];
    const int64_t count = starts[group + 1] - starts[group];
    if (EncodeIf<kTiesToEven, kFloat32>(encoder, in, count, out) ||
        EncodeIf<kE2m1, kFloat32>(encoder, in, count, out) ||
        EncodeIf<kTiesToEven, kFloat16>(encoder, in, count, out) ||
        EncodeIf<kTiesToEven, kBFloat16>(encoder, in, count, out) ||
        EncodeIf<kE4m3, kFloat32>(encoder, in, count, out) ||
        EncodeIf<kTiesAway, kFloat32>(encoder, in, count, out)) {
      continue;
    }
    for (int64_t i = 0; i < count; ++i) out[i] = encoder.Code(in[i]);
  }
}

// As EncodeE2m1 of values / step. A sum with 2^22 times a number's binade rounds it to e2m1, and
// 3 more make the code appear in the sum's last three bits when twice its exponent is added.
HWY_INLINE void EncodeE2m1Lanes(const float* values, float step, int32_t* codes, float* decoded) {
  const Floats d;
  const Vec quotients = hn::Div(hn::LoadU(d, values), hn::Set(d, step));
  const Vec magnitudes = hn::Min(hn::Abs(quotients), hn::Set(d, kE2m1Max));
  const Vec binades = hn::Max(hn::And(magnitudes, hn::Inf(d)), hn::Set(d, 1));
  const Vec aligners = hn::Mul(binades, hn::Set(d, 0x1p22F + 3));
  const Vec sums = hn::Add(magnitudes, aligners);
  const auto bits = hn::BitCast(Ints(), sums);
  const auto signs = hn::IfThenElseZero(hn::RebindMask(Ints(), hn::Lt(quotients, hn::Zero(d))),
                                        hn::Set(Ints(), 8));
  hn::StoreU(hn::OrAnd(signs, hn::Add(bits, hn::ShiftRight<22>(bits)), hn::Set(Ints(), 7)), Ints(),
             codes);
  hn::StoreU(hn::Mul(hn::CopySignToAbs(hn::Sub(sums, aligners), quotients), hn::Set(d, step)), d,
             decoded);
}

HWY_FLATTEN void RoundOwnNvfp4(const RoundingJob& job, int64_t row, const float* values,
                               int32_t* codes, float* decoded) {
  const Floats d;
  const rules::Setting setting = job.setting;
  uint8_t* scales = static_cast<uint8_t*>(job.scales) + row * job.groups();
  for (int64_t first = 0; first < job.k; first += kChunkSize) {
    const int64_t count = std::min(kChunkSize, job.k - first);
    std::array<float, kChunkSize / kNvfp4GroupSize> of_group{};  // Its largest, and then its scale.
    for (int64_t i = 0; i < count; i += kLanes) {
      float& largest = of_group[i / kNvfp4GroupSize];
      largest = std::max(largest, hn::ReduceMax(d, hn::Abs(hn::LoadU(d, values + first + i))));
    }
    for (float& value : of_group) value = rules::OwnNvfp4::Fit(setting, {0, value}, 0).params.scale;
    for (int64_t group = 0; group < count / kNvfp4GroupSize; ++group) {
      scales[first / kNvfp4GroupSize + group] = EncodeE4m3(of_group[group]);
    }
    for (int64_t i = first; i < first + count; i += kLanes) {
      const float step = of_group[(i - first) / kNvfp4GroupSize] * setting.tensor_scale.value;
      EncodeE2m1Lanes(values + i, step, codes + i, decoded + i);
    }
  }
}

void StoreCodes(const RoundingJob& job, int64_t row, const int32_t* HWY_RESTRICT codes) {
  const bool nibbles = CodeBits(job.setting.scheme.preset) == 4;
  const int64_t size = nibbles ? CeilDiv(job.k, 2) : job.k;
  uint8_t* HWY_RESTRICT bytes = static_cast<uint8_t*>(job.codes) + row * size;
  for (int64_t i = 0; i < size; ++i) {
    bytes[i] = static_cast<uint8_t>(nibbles ? codes[2 * i] | codes[2 * i + 1] << 4 : codes[i]);
  }
}

// Adds the squares of kLanes pieces, each summed as in PieceLoss, to one lane each.
HWY_INLINE void AddSquares(Vec (&values)[kPieceSize], double RowLoss::* sum, RowLoss* lanes) {
  const Floats d;
  // Each round moves the lowest bit of an element's index to the top. After four, vector i holds
  // element i of every piece.
#pragma GCC unroll 4
  for (int round = 1; round < kPieceSize; round *= 2) {
    Vec next[kPieceSize];
#pragma GCC unroll 8
    for (int i = 0; i < kPieceSize / 2; ++i) {
      next[i] = hn::ConcatEven(d, values[2 * i + 1], values[2 * i]);
      next[kPieceSize / 2 + i] = hn::ConcatOdd(d, values[2 * i + 1], values[2 * i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kPieceSize; ++i) values[i] = next[i];
  }
  std::array<float, kLanes> sums{};
  if constexpr (HWY_NATIVE_FMA) {
    Vec squares = hn::Zero(d);
#pragma GCC unroll 16
    for (const Vec& vector : values) squares = hn::MulAdd(vector, vector, squares);
    hn::StoreU(squares, d, sums.data());
  } else {
    for (const Vec& vector : values) {
      std::array<float, kLanes> row;
      hn::StoreU(vector, d, row.data());
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] = fmaf(row[lane], row[lane], sums[lane]);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane].*sum += sums[lane];
}

void AddLoss(const float* source, const float* kept, const float* decoded, int64_t count,
             float unit, RowLoss* lanes) {
  const Floats d;
  constexpr int64_t kBlock = kPieceSize * kLanes;
  if (kept != source) {
    int32_t dropped = 0;
    for (int64_t i = 0; i < count; ++i) dropped += kept[i] != source[i] ? 1 : 0;
    lanes->dropped_nonzeros += dropped;
  }
  Vec largest = hn::Zero(d);
  std::array<float, kBlock> padded[2];
  for (int64_t first = 0; first < count; first += kBlock) {
    const float* from[] = {source + first, decoded + first};
    for (int i = 0; i < 2 && count - first < kBlock; ++i) {
      std::fill(std::copy_n(from[i], count - first, padded[i].begin()), padded[i].end(), 0);
      from[i] = padded[i].data();
    }
    Vec values[kPieceSize];
#pragma GCC unroll 16
    for (int i = 0; i < kPieceSize; ++i) {
      const Vec error =
          hn::Sub(hn::LoadU(d, from[1] + i * kLanes), hn::LoadU(d, from[0] + i * kLanes));
      largest = hn::Max(largest, hn::Abs(error));
      values[i] = hn::Mul(error, hn::Set(d, unit));
    }
    AddSquares(values, &RowLoss::error_squares, lanes + first / kPieceSize);
#pragma GCC unroll 16
    for (int i = 0; i < kPieceSize; ++i) {
      values[i] = hn::Mul(hn::LoadU(d, from[0] + i * kLanes), hn::Set(d, unit));
    }
    AddSquares(values, &RowLoss::source_squares, lanes + first / kPieceSize);
  }
  lanes->largest_error = std::max(lanes->largest_error, hn::ReduceMax(d, largest));
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(PruneToTwoOfFour);
void PruneToTwoOfFour(const float* values, int64_t count, float* kept) {
  HWY_DYNAMIC_DISPATCH(PruneToTwoOfFour)(values, count, kept);
}

HWY_EXPORT(MeasureGroups);
void MeasureGroups(const float* values, const int32_t* starts, std::span<rules::Range> ranges) {
  HWY_DYNAMIC_DISPATCH(MeasureGroups)(values, starts, ranges);
}

HWY_EXPORT(FitOwnIntegers);
void FitOwnIntegers(const RoundingJob& job, int64_t row, std::span<const rules::Range> ranges,
                    std::span<rules::Encoder> encoders) {
  HWY_DYNAMIC_DISPATCH(FitOwnIntegers)(job, row, ranges, encoders);
}

HWY_EXPORT(EncodeGroups);
void EncodeGroups(const float* values, const int32_t* starts,
                  std::span<const rules::Encoder> encoders, int32_t* codes) {
  HWY_DYNAMIC_DISPATCH(EncodeGroups)(values, starts, encoders, codes);
}

HWY_EXPORT(RoundOwnNvfp4);
void RoundOwnNvfp4(const RoundingJob& job, int64_t row, const float* values, int32_t* codes,
                   float* decoded) {
  HWY_DYNAMIC_DISPATCH(RoundOwnNvfp4)(job, row, values, codes, decoded);
}

HWY_EXPORT(StoreCodes);
void StoreCodes(const RoundingJob& job, int64_t row, const int32_t* codes) {
  HWY_DYNAMIC_DISPATCH(StoreCodes)(job, row, codes);
}

HWY_EXPORT(AddLoss);
void AddLoss(const float* source, const float* kept, const float* decoded, int64_t count,
             float unit, RowLoss* lanes) {
  HWY_DYNAMIC_DISPATCH(AddLoss)(source, kept, decoded, count, unit, lanes);
}

}  // namespace quantd::cpu
#endif
