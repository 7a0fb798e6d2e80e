#include <algorithm>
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
  using enum DType;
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
        EncodeIf<kTiesAway, kFloat32>(encoder, in, count, out)) {
      continue;
    }
    for (int64_t i = 0; i < count; ++i) out[i] = encoder.Code(in[i]);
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

HWY_FLATTEN void AddLoss(const float* HWY_RESTRICT source, const float* HWY_RESTRICT kept,
                         const float* HWY_RESTRICT decoded, int64_t count,
                         LossLanes& HWY_RESTRICT lanes) {
  for (int64_t start = 0; start < count; start += kLossLanes) {
    const int64_t width = std::min<int64_t>(kLossLanes, count - start);
    for (int64_t lane = 0; lane < width; ++lane) {
      RowLoss loss = lanes[lane];
      loss.Add(source[start + lane], kept[start + lane], decoded[start + lane]);
      lanes.error_squares[lane] = loss.error_squares;
      lanes.source_squares[lane] = loss.source_squares;
      lanes.largest_error[lane] = loss.largest_error;
      lanes.dropped_nonzeros[lane] = loss.dropped_nonzeros;
    }
  }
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

HWY_EXPORT(EncodeGroups);
void EncodeGroups(const float* values, const int32_t* starts,
                  std::span<const rules::Encoder> encoders, int32_t* codes) {
  HWY_DYNAMIC_DISPATCH(EncodeGroups)(values, starts, encoders, codes);
}

HWY_EXPORT(StoreCodes);
void StoreCodes(const RoundingJob& job, int64_t row, const int32_t* codes) {
  HWY_DYNAMIC_DISPATCH(StoreCodes)(job, row, codes);
}

HWY_EXPORT(AddLoss);
void AddLoss(const float* source, const float* kept, const float* decoded, int64_t count,
             LossLanes& lanes) {
  HWY_DYNAMIC_DISPATCH(AddLoss)(source, kept, decoded, count, lanes);
}

}  // namespace quantd::cpu
#endif
