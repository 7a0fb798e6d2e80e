// The fast kernel of Quantize for integer codes. It measures, searches, fits and encodes as
// general.cu does; the later reads of the row hit the cache.

#include <algorithm>
#include <bit>

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/quantize/pieces.cuh"

namespace quantd::cuda::fast {
namespace {

constexpr int kPiecesInFlight = 4;
constexpr int kLargestGroup = 128;
constexpr int kMostSharedBytes = 47 << 10;

// A range as a pair: the least weight, and the greatest negated. Half2::Min merges two.
template <DType kType>
__device__ Half2<kType> PackedRange(const Piece& piece) {
  using P = Half2<kType>;
  P low{piece.pairs[0]};
  P high = low;
#pragma unroll
  for (int i = 1; i < kPieceSize / 2; ++i) {
    low = low.Min({piece.pairs[i]});
    high = high.Max({piece.pairs[i]});
  }
  high.bits ^= P::kSigns;
  return P{LowHalves(low.bits, high.bits)}.Min({HighHalves(low.bits, high.bits)});
}

// Adding kRounder to a quotient rounds it to a whole number of steps, and leaves in the low half of
// the sum's bits the float16 that is kLevelBase plus that number.
constexpr float kLevelBase = 1536;
constexpr uint32_t kLevelBaseBits = 0x6600;
constexpr float kRounder = 0x1.8p23F + kLevelBaseBits;

// A group whose step is below Divider::kLeastStep is divided as if it were this much larger.
constexpr float kLift = 0x1p100F;

// A pair of float16, each rounded to the nearest e4m3.
__device__ Halves RoundedToE4m3(Halves pair) {
  if constexpr (ptx::kHasFp8) return {ptx::ThroughE4m3(pair.bits)};
  const auto round = [](float value) {
    return copysignf(NearestE4m3(fminf(fabsf(value), kE4m3Max)), value);
  };
  return Halves::Of(round(pair.At(0)), round(pair.At(1)));
}

// What encoding a piece needs of its group's fit.
struct alignas(16) Levels {
  LevelDivider divider;
  Halves lowest;  // The least and greatest level, plus kLevelBase.
  Halves highest;
  uint32_t scale;  // Halves, or a float32.
  Halves offset;
  Halves centre;    // Added to a level, gives what is scaled.
  uint32_t rebase;  // Added to the packed bits of levels, gives the codes.

  // A group is lifted if `highest`, which is positive, is stored with its sign bits set.
  __device__ bool lifted() const { return (highest.bits & Halves::kSigns) != 0; }
};

// With kRescales, it is w4a8 in groups, whose weights a GEMM rounds to int8.
template <Preset kPreset, DType kSource, bool kRescales>
struct Integers {
  using Rule = std::conditional_t<
      kPreset == Preset::kW4a8, rules::OwnW4a8,
      std::conditional_t<kPreset == Preset::kW4afp8, rules::OwnW4afp8, rules::OwnInteger>>;
  static constexpr int kBits = CodeBits(kPreset);
  static constexpr bool kIsSigned = CodeTypeOf(kPreset) == CodeType::kInt8;
  static constexpr int kHalfWordCodes = 16 / kBits;
  static constexpr bool kStepHasSourceType = std::is_same_v<Rule, rules::OwnInteger>;
  static constexpr DType kScaleType = kStepHasSourceType ? kSource : DType::kFloat16;
  static constexpr bool kScalesInHalves =
      kScaleType == DType::kFloat16 && (kPreset != Preset::kW4a8 || kRescales);

  __device__ static Levels LevelsOf(const rules::GroupFit& fit, float channel_scale) {
    const rules::Encoder& encoder = fit.encoder;
    const float scale =
        kPreset == Preset::kW4a8 && !kRescales ? 16 * channel_scale : fit.params.scale;
    // Packing sums the levels' bits, each shifted to its place, modulo 2^32.
    constexpr uint32_t kOnes = kBits == 4 ? 0x11111111 : 0x01010101;
    const uint32_t zero = kIsSigned ? 0x80 : static_cast<uint32_t>(encoder.zero);
    const bool lifted = fabsf(encoder.step) < Divider::kLeastStep;
    return {
        .divider = DividerBy(lifted ? kLift * encoder.step : encoder.step),
        .lowest = Halves::Of(kLevelBase + encoder.low - encoder.zero),
        .highest = Halves::Of((lifted ? -1.0F : 1.0F) * (kLevelBase + encoder.high - encoder.zero)),
        .scale = kScalesInHalves ? Halves::Of(scale).bits : FloatToBits(scale),
        .offset = Halves::Of(fit.params.offset),
        .centre =
            Halves::Of((kPreset == Preset::kW4afp8 ? encoder.zero - kInt4Zero : 0) - kLevelBase),
        .rebase = (zero - kLevelBaseBits) * kOnes};
  }

  // A pair of levels as a pair of kScaleType, before the factor of the row or the tensor.
  __device__ static Half2<kScaleType> Decode(Halves pair, const Levels& levels) {
    const Halves centred = pair + levels.centre;
    if constexpr (!kScalesInHalves) {
      const float scale = BitsToFloat(levels.scale);
      return Half2<kScaleType>::Of(centred.At(0) * scale, centred.At(1) * scale);
    } else if constexpr (kRescales) {
      // Around kLevelBase a float16 holds whole numbers only. No scale is above 16, so the levels
      // from -8 to 7 stay within int8.
      const Halves base = Halves::Of(kLevelBase);
      return centred.Fma({levels.scale}, base) - base;
    } else {
      const Halves scaled = centred * Halves{levels.scale};
      return kPreset == Preset::kW4afp8 ? RoundedToE4m3(scaled + levels.offset) : scaled;
    }
  }

  // Two weights' levels, before they are clamped.
  __device__ static Halves Round(float first, float second, const LevelDivider& divider) {
    if constexpr (kStepHasSourceType) {
      // A quotient of two 16-bit floats is either halfway between whole numbers or 2^-12 from that.
      // The sum's grid of 2^-13 tells the two apart, and hides the error of the reciprocal.
      return Halves::Of(fmaf(first, divider.reciprocal, kLevelBase),
                        fmaf(second, divider.reciprocal, kLevelBase));
    }
    static_assert(kStepHasSourceType || kBits == 4);
    return {LowHalves(FloatToBits(divider.Divide(first) + kRounder),
                      FloatToBits(divider.Divide(second) + kRounder))};
  }

  // A word of codes pairs each of its low half with the one that is 16 bits above it.
  template <bool kLifted>
  __device__ static PieceLoss Encode(const Piece& piece, const Levels& levels, float factor,
                                     uint32_t (&words)[kBits / 2]) {
    constexpr float kFactor = kLifted ? kLift : 1;
    float values[kPieceSize];
    Widen<kSource>(piece, values);
    PieceLoss loss;
#pragma unroll
    for (int word = 0; word < kBits / 2; ++word) {
      const int first = word * 2 * kHalfWordCodes;
      Half2<kScaleType> decoded[kHalfWordCodes];
      uint32_t codes = levels.rebase;
#pragma unroll
      for (int i = 0; i < kHalfWordCodes; ++i) {
        const Halves rounded = Round(kFactor * values[first + i],
                                     kFactor * values[first + i + kHalfWordCodes], levels.divider);
        const Halves pair =
            rounded.Max(levels.lowest).Min(kLifted ? -levels.highest : levels.highest);
        codes += pair.bits << (kBits * i);
        decoded[i] = Decode(pair, levels);
      }
      words[word] = kIsSigned ? codes ^ 0x80808080 : codes;
#pragma unroll
      for (int i = 0; i < 2 * kHalfWordCodes; ++i) {
        float weight = decoded[i % kHalfWordCodes].At(i / kHalfWordCodes);
        if constexpr (kPreset == Preset::kW4afp8 || kRescales) weight *= factor;
        loss.Add(values[first + i], weight - values[first + i], /*unit=*/1);
      }
    }
    return loss;
  }
};

// How the pieces of a row fall into groups.
struct Grouping {
  int pieces;
  int groups;
  int shift;  // A piece's group is its index shifted by this.

  QUANTD_HD bool per_channel() const { return groups == 1; }
  // One for each piece of whole groups, or for each warp's share of the row.
  QUANTD_HD int ranges() const { return per_channel() ? kRowWarps : groups << shift; }
};

template <DType kSource>
__device__ void Measure(const uint4* source, const Grouping& grouping, uint32_t* ranges) {
  using P = Half2<kSource>;
  P of_row{P::kInfinities};
  const auto note = [&](int index, const Piece& piece) {
    const P range = PackedRange<kSource>(piece);
    of_row = of_row.Min(range);
    if (!grouping.per_channel()) ranges[index] = range.bits;
  };
  int index = Thread();
#pragma unroll 1
  for (; index + (kPiecesInFlight - 1) * kRowThreads < grouping.pieces;
       index += kPiecesInFlight * kRowThreads) {
    Piece pieces[kPiecesInFlight];
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i)
      pieces[i] = LoadPiece(source + 2 * index, i * kRowThreads);
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) note(index + i * kRowThreads, pieces[i]);
  }
#pragma unroll 1
  for (; index < grouping.pieces; index += kRowThreads) note(index, LoadPiece(source, index));
  if (grouping.per_channel()) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      of_row = of_row.Min({__shfl_xor_sync(kWholeWarp, of_row.bits, distance)});
    }
    if (Lane() == 0) ranges[Warp()] = of_row.bits;
  } else if (const int padding = grouping.pieces + Thread(); padding < grouping.ranges()) {
    ranges[padding] = P::kInfinities;
  }
}

template <DType kSource>
__device__ rules::Range RangeOf(int group, const Grouping& grouping, const uint32_t* ranges) {
  using P = Half2<kSource>;
  const int count = grouping.per_channel() ? kRowWarps : 1 << grouping.shift;
  const auto* pairs = reinterpret_cast<const uint2*>(ranges + group * count);
  P range{P::kInfinities};
#pragma unroll
  for (int i = 0; i < kLargestGroup / kPieceSize / 2; ++i) {
    if (2 * i < count) range = range.Min(P{pairs[i].x}.Min({pairs[i].y}));
  }
  return {range.At(0) + 0.0F, 0.0F - range.At(1)};
}

// TrialSquares for a row that is one group. It has work for only one team, so both halves of a warp
// take half of each piece, and then add their terms in turn.
template <Preset kPreset, DType kSource>
__device__ float RowTrialSquares(const uint4* row, int pieces, const rules::TrialLevels& levels) {
  static_assert(2 * rules::kTrials == kWarpSize);
  constexpr int kOwn = kPieceSize / 2;
  constexpr bool kPenalizes = rules::PenalizesShrinking(kPreset);
  rules::TrialSums sums;
#pragma unroll 2
  for (int piece = 0; piece < pieces; ++piece) {
    const uint4 words = __ldg(row + 2 * piece + Lane() / rules::kTrials);
    const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
    float steps[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      steps[i] = Half2<kSource>{pairs[i / 2]}.At(i % 2) * levels.reciprocal_step;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (const float own : steps) {
        sums.Add(own, rules::Miss<false>(own, levels.low, levels.high), /*importance=*/1);
      }
      const auto take = [half](float& sum) {
        sum = __shfl_sync(kWholeWarp, sum, half * rules::kTrials + Lane() % rules::kTrials);
      };
      take(sums.misses);
      if (kPenalizes) take(sums.products), take(sums.weights);
    }
  }
  return kPenalizes ? sums.Penalized() : sums.misses;
}

// As SearchGroups, but it leaves the factor of each group's best trial.
template <Preset kPreset, DType kSource>
__device__ void Search(const RoundingJob& job, const uint4* source, const Grouping& grouping,
                       const uint32_t* ranges, float* factors) {
  const int trial = Thread() % rules::kTrials;
#pragma unroll 1
  for (int first = 0; first < grouping.groups; first += kRowThreads / rules::kTrials) {
    if (first + Warp() * (kWarpSize / rules::kTrials) >= grouping.groups) break;
    // A team without a group repeats its neighbour's, since it must take part in the shuffles.
    const int group = min(first + Thread() / rules::kTrials, grouping.groups - 1);
    const int piece = group << grouping.shift;
    const rules::TrialLevels levels = job.Trial(RangeOf<kSource>(group, grouping, ranges), trial);
    const float squares =
        grouping.per_channel()
            ? RowTrialSquares<kPreset, kSource>(source, grouping.pieces, levels)
            : TrialSquares<kPreset, kSource>(
                  source + 2 * piece, min(1 << grouping.shift, grouping.pieces - piece), levels);
    const int best = BestOfTeam(squares, levels);
    if (trial == 0 && group == first + Thread() / rules::kTrials) {
      factors[group] = rules::TrialFactor(job.setting, best);
    }
  }
}

// Returns the row's channel scale, if the scheme has one. Without a search, `factors` is null.
template <Preset kPreset, DType kSource, bool kRescales>
__device__ float Fit(const RoundingJob& job, const Grouping& grouping, const uint32_t* ranges,
                     const float* factors, Levels* levels) {
  using Scheme = Integers<kPreset, kSource, kRescales>;
  const auto range_of = [&](int group) {
    const rules::Range range = RangeOf<kSource>(group, grouping, ranges);
    return factors != nullptr ? rules::TrialRange(range, factors[group]) : range;
  };
  float channel_scale = 0;
  if constexpr (kPreset == Preset::kW4a8) {
    for (int group = Thread(); group < grouping.groups; group += kRowThreads) {
      channel_scale =
          fmaxf(channel_scale, Scheme::Rule::ChannelScaleFor(job.setting, range_of(group)));
    }
    channel_scale = LargestInBlock(channel_scale);
    if (Thread() == 0) job.channel_scales[blockIdx.x] = channel_scale;
  }
  for (int group = Thread(); group < grouping.groups; group += kRowThreads) {
    const rules::Range range = range_of(group);
    const rules::GroupFit fit =
        factors != nullptr
            ? rules::WithSign(
                  Scheme::Rule::Fit(job.setting, rules::Unswapped(range), channel_scale), range)
            : Scheme::Rule::Fit(job.setting, range, channel_scale);
    job.StoreParams(int64_t{blockIdx.x} * grouping.groups + group, fit.params);
    levels[group] = Scheme::LevelsOf(fit, channel_scale);
  }
  return channel_scale;
}

template <Preset kPreset, DType kSource, bool kSearches, bool kRescales = false>
__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    RoundIntegers(const __grid_constant__ RoundingJob job, Grouping grouping) {
  using Scheme = Integers<kPreset, kSource, kRescales>;
  extern __shared__ Levels levels[];
  auto* ranges = reinterpret_cast<uint32_t*>(levels + grouping.groups);
  const int64_t first_piece = int64_t{blockIdx.x} * grouping.pieces;
  const uint4* source = static_cast<const uint4*>(job.source) + 2 * first_piece;

  Measure<kSource>(source, grouping, ranges);
  __syncthreads();
  const RoundingJob own_job = Specialized<typename Scheme::Rule, kPreset>(job, Scheme::kScaleType);
  float* factors = nullptr;
  if constexpr (kSearches) {
    factors = reinterpret_cast<float*>(ranges + grouping.ranges());
    Search<kPreset, kSource>(own_job, source, grouping, ranges, factors);
    __syncthreads();
  }
  const float channel_scale =
      Fit<kPreset, kSource, kRescales>(own_job, grouping, ranges, factors, levels);
  __syncthreads();

  struct alignas(2 * Scheme::kBits) Codes {
    uint32_t words[Scheme::kBits / 2];
  };
  const uint4* from = KeepInRegister(source + 2 * Thread());
  Codes* to = KeepInRegister(static_cast<Codes*>(job.codes) + first_piece + Thread());
  RowLoss loss;
  const float factor = kRescales ? channel_scale : job.setting.tensor_scale.value;
#pragma unroll 1
  for (int index = Thread(); index < grouping.pieces; index += kRowThreads) {
    const Piece piece = LoadPiece(from, 0);
    const Levels own = levels[index >> grouping.shift];
    Codes encoded;
    loss.Add(own.lifted() ? Scheme::template Encode<true>(piece, own, factor, encoded.words)
                          : Scheme::template Encode<false>(piece, own, factor, encoded.words));
    *to = encoded;
    from = KeepInRegister(from + 2 * kRowThreads);
    to = KeepInRegister(to + kRowThreads);
  }
  StoreRowLoss(loss, job.losses + blockIdx.x);
}

using Kernel = void (*)(RoundingJob, Grouping);

template <DType kSource, bool kSearches>
Kernel KernelFor(const rules::Setting& setting) {
  using enum Preset;
  const bool own_type = setting.scale_type == kSource;
  switch (setting.scheme.preset) {
    case kW4a16:
      return own_type ? RoundIntegers<kW4a16, kSource, kSearches> : nullptr;
    case kW8a16:
      return own_type ? RoundIntegers<kW8a16, kSource, kSearches> : nullptr;
    case kW8a8:
      return own_type ? RoundIntegers<kW8a8, kSource, kSearches> : nullptr;
    case kW4a8:
      return setting.scheme.grouped() ? RoundIntegers<kW4a8, kSource, kSearches, true>
                                      : RoundIntegers<kW4a8, kSource, kSearches>;
    case kW4afp8:
      // Beyond this, the rest of a step's reciprocal could underflow.
      return setting.tensor_scale.value <= 0x1p80F ? RoundIntegers<kW4afp8, kSource, kSearches>
                                                   : nullptr;
    case kNvfp4:
    case kNvfp4a16:
    case kW16a16:
    case kFp8:
    case kMxfp4:
    case kMxfp4afp8:
      break;
  }
  return nullptr;
}

template <DType kSource>
Kernel KernelFor(const RoundingJob& job) {
  return (job.searches ? KernelFor<kSource, true> : KernelFor<kSource, false>)(job.setting);
}

}  // namespace

bool TryIntegers(const RoundingJob& job, cudaStream_t stream) {
  const Scheme& scheme = job.setting.scheme;
  const Kernel kernel = job.setting.source_type == DType::kFloat16
                            ? KernelFor<DType::kFloat16>(job)
                            : KernelFor<DType::kBFloat16>(job);
  if (kernel == nullptr || scheme.group_size > kLargestGroup) return false;
  const Grouping grouping{
      .pieces = static_cast<int>(job.k / kPieceSize),
      .groups = static_cast<int>(job.groups()),
      .shift = scheme.group_size == kPerChannel
                   ? 31
                   : std::countr_zero(unsigned{1} * scheme.group_size / kPieceSize)};
  const size_t shared_bytes =
      grouping.groups * (sizeof(Levels) + sizeof(float)) + grouping.ranges() * sizeof(uint32_t);
  if (shared_bytes > kMostSharedBytes) return false;
  kernel<<<job.n, kRowThreads, shared_bytes, stream>>>(job, grouping);
  return true;
}

}  // namespace quantd::cuda::fast
