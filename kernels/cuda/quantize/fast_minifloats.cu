// The fast kernels of Quantize for e2m1 and e4m3 codes. Groups of e2m1 are one or two pieces, so a
// thread measures, searches, fits and encodes by itself.

#include "kernels/cuda/quantize/pieces.cuh"

namespace quantd::cuda::fast {
namespace {

// The scale that OwnNvfp4 fits.
__device__ float FitNvfp4(float largest, float unit, const Divider& by_widest) {
  const float wanted =
      largest == 0 ? 1 : fminf(fmaxf(by_widest.Divide(largest), 0x1p-9F), kE4m3Max);
  const float scale = NearestE4m3(wanted);
  const bool clips = scale < kE4m3Max && largest > rules::OwnNvfp4::kReach * scale * unit;
  return clips ? scale + Binade(wanted, 0x1p-6F) / 8 : scale;
}

// The largest magnitude as the best of the first `trials` has it. A fit of e2m1 looks at no more.
template <Preset kPreset, DType kSource>
__device__ float Searched(const RoundingJob& job, float largest, const uint4* group, int pieces,
                          int trials) {
  float first_reciprocal = 0;
  float least = 0;
  int best = 0;
#pragma unroll 1
  for (int trial = 0; trial < trials; ++trial) {
    const rules::TrialLevels levels = job.Trial({0, largest}, trial);
    if (trial == 0) first_reciprocal = levels.reciprocal_step;
    const float cost = rules::TrialCost(TrialSquares<kPreset, kSource>(group, pieces, levels),
                                        levels.reciprocal_step, first_reciprocal);
    if (trial == 0 || cost < least) least = cost, best = trial;  // As BestTrial chooses.
  }
  return rules::TrialRange({0, largest}, rules::TrialFactor(job.setting, best)).high;
}

// `divide` gives a quotient by `step`, which is also what a code decodes by.
template <DType kSource, typename Divide>
__device__ PieceLoss EncodeE2m1Piece(const Piece& piece, float step, const Divide& divide,
                                     uint2& codes) {
  // The grid of e2m1 has two points in each binade, and below 1 is that of the binade of 1. So a
  // sum with 2^22 times the binade rounds to it. The 3 more make the code appear, in the sum's last
  // three bits, when twice its exponent is added.
  constexpr float kAligner = 0x1p22F + 3;
  float values[kPieceSize];
  float quotients[kPieceSize];
  Widen<kSource>(piece, values);
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) quotients[i] = divide(values[i]);
  PieceLoss loss;
  uint32_t words[2];
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    uint32_t magnitudes = 0;
    uint32_t signs = 0;
#pragma unroll
    for (int i = 8 * word; i < 8 * word + 8; ++i) {
      const float magnitude = fminf(fabsf(quotients[i]), kE2m1Max);
      const float binade = Binade(magnitude, 1);
      const float sum = fmaf(binade, kAligner, magnitude);
      magnitudes = __funnelshift_r(magnitudes, FloatToBits(sum) + (FloatToBits(sum) >> 22), 4);
      signs = __funnelshift_l(FloatToBits(quotients[i ^ 7]), signs, 4);
      loss.Add(values[i], fmaf(binade, -kAligner, sum) * step - fabsf(values[i]), /*unit=*/1);
    }
    words[word] = (magnitudes & 0x77777777) | (signs & 0x88888888);
  }
  codes = {words[0], words[1]};
  return loss;
}

template <DType kSource, bool kSearches>
__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    RoundNvfp4(const __grid_constant__ RoundingJob job, int pieces) {
  static_assert(kPieceSize == kNvfp4GroupSize);
  const int64_t first_piece = int64_t{blockIdx.x} * pieces;
  const uint4* source = static_cast<const uint4*>(job.source) + 2 * first_piece;
  const float unit = job.setting.tensor_scale.value;
  const Divider by_widest = Divider::By(kE2m1Max * unit);
  RowLoss loss;
  Piece next = LoadPiece(source, min(Thread(), pieces - 1));
  const uint4* from = source + 2 * Thread();
  uint8_t* scale_to = static_cast<uint8_t*>(job.scales) + first_piece + Thread();
  uint2* codes_to = static_cast<uint2*>(job.codes) + first_piece + Thread();
  for (int index = Thread(); index < pieces; index += kRowThreads) {
    const Piece piece = next;
    from = KeepInRegister(from + 2 * kRowThreads);
    if (index + kRowThreads < pieces) next = LoadPiece(from, 0);
    float largest = Largest<kSource>(piece);
    if constexpr (kSearches) {
      largest = Searched<Preset::kNvfp4, kSource>(
          Specialized<rules::OwnNvfp4, Preset::kNvfp4>(job, DType::kE4m3), largest,
          source + 2 * index, 1, rules::kTrials);
    }
    const float scale = FitNvfp4(largest, unit, by_widest);
    // The scale is an e4m3, whose bits are those of a float16 that is 2^8 times smaller.
    *scale_to = static_cast<uint8_t>(Halves::Of(scale * 0x1p-8F, 0).bits >> 7);
    uint2 codes;
    const LevelDivider divider = DividerBy(scale * unit);
    loss.Add(EncodeE2m1Piece<kSource>(
        piece, scale * unit, [divider](float value) { return divider.Divide(value); }, codes));
    *codes_to = codes;
    scale_to = KeepInRegister(scale_to + kRowThreads);
    codes_to = KeepInRegister(codes_to + kRowThreads);
  }
  StoreRowLoss(loss, job.losses + blockIdx.x);
}

template <DType kSource, bool kSearches>
__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    RoundMxfp4(const __grid_constant__ RoundingJob job, int pieces) {
  static_assert(2 * kPieceSize == kMxfp4GroupSize);
  const int64_t first_piece = int64_t{blockIdx.x} * pieces;
  const uint4* source = static_cast<const uint4*>(job.source) + 2 * first_piece;
  const RoundingJob own_job = Specialized<rules::OwnMxfp4, Preset::kMxfp4>(job, DType::kUInt8);
  RowLoss loss;
  Piece next = LoadPiece(source, min(Thread(), pieces - 1));
  // All threads of a warp stay for the shuffles.
  for (int index = Thread(); index - Lane() < pieces; index += kRowThreads) {
    const Piece piece = next;
    if (index + kRowThreads < pieces) next = LoadPiece(source, index + kRowThreads);
    const float own = Largest<kSource>(piece);
    float largest = fmaxf(own, __shfl_xor_sync(kWholeWarp, own, 1));
    if (index >= pieces) continue;
    if constexpr (kSearches) {
      constexpr int kDistinctTrials = 3;
      largest = Searched<Preset::kMxfp4, kSource>(own_job, largest, source + 2 * (index & ~1), 2,
                                                  kDistinctTrials);
    }
    const float scale = own_job.Fit({0, largest}, 0).params.scale;
    if (index % 2 == 0) {
      static_cast<uint8_t*>(job.scales)[(first_piece + index) / 2] = EncodeE8m0(scale);
    }
    // A power of two has an exact reciprocal. The addition drops the sign of a zero.
    const float reciprocal = __frcp_rn(scale);
    loss.Add(EncodeE2m1Piece<kSource>(
        piece, scale, [reciprocal](float value) { return value * reciprocal + 0.0F; },
        static_cast<uint2*>(job.codes)[first_piece + index]));
  }
  StoreRowLoss(loss, job.losses + blockIdx.x);
}

// `divide` gives a magnitude's quotient by `step`, which is also what a code decodes by.
template <DType kSource, typename Divide>
__device__ PieceLoss EncodeE4m3Piece(const Piece& piece, float step, const Divide& divide,
                                     uint4& codes) {
  float values[kPieceSize];
  Widen<kSource>(piece, values);
  PieceLoss loss;
  uint32_t pairs[kPieceSize / 2];  // The codes are in their upper bytes.
#pragma unroll
  for (int pair = 0; pair < kPieceSize / 2; ++pair) {
    float levels[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float value = values[2 * pair + i];
      const float level = NearestE4m3(fminf(divide(fabsf(value)), kE4m3Max));
      loss.Add(value, level * step - fabsf(value), /*unit=*/1);
      // The code has no sign if the quotient is zero in float32.
      levels[i] = value * 0x1p100F < step * -0x1p-50F ? -level : level;
    }
    // An e4m3's bits are those of a float16 that is 2^8 times smaller.
    const Halves small = Halves::Of(levels[0], levels[1]) * Halves::Of(0x1p-8F);
    pairs[pair] = small.bits << 1 | (small.bits & Halves::kSigns);
  }
  const auto word = [&](int i) { return __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x7531); };
  codes = {word(0), word(1), word(2), word(3)};
  return loss;
}

template <DType kSource>
__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    RoundFp8(const __grid_constant__ RoundingJob job, int pieces) {
  extern __shared__ Divider dividers[];
  const int64_t first_piece = int64_t{blockIdx.x} * pieces;
  const uint4* source = static_cast<const uint4*>(job.source) + 2 * first_piece;
  float largest = 0;
  if (job.shared_largest == nullptr) {
#pragma unroll 4
    for (int index = Thread(); index < pieces; index += kRowThreads) {
      largest = fmaxf(largest, Largest<kSource>(LoadPiece(source, index)));
    }
    largest = LargestInBlock(largest);
  }
  const RoundingJob own_job = Specialized<rules::OwnFp8, Preset::kFp8>(job, job.setting.scale_type);
  const int groups = static_cast<int>(job.groups());
  for (int group = Thread(); group < groups; group += kRowThreads) {
    dividers[group] = Divider::By(own_job.FitGroup(blockIdx.x, group, {0, largest}, 0).step);
  }
  __syncthreads();

  RowLoss loss;
#pragma unroll 1
  for (int index = Thread(); index < pieces; index += kRowThreads) {
    const Piece piece = LoadPiece(source, index);
    const Divider divider = dividers[groups > 1 ? index / (kFp8BlockSize / kPieceSize) : 0];
    // A group with a tinier step is divided as if it were this much larger.
    const float lift = divider.step < Divider::kLeastStep ? 0x1p100F : 1;
    const Divider lifted = lift == 1 ? divider : Divider::By(lift * divider.step);
    loss.Add(EncodeE4m3Piece<kSource>(
        piece, divider.step, [&](float value) { return lifted.Divide(lift * value); },
        static_cast<uint4*>(job.codes)[first_piece + index]));
  }
  StoreRowLoss(loss, job.losses + blockIdx.x);
}

using Kernel = void (*)(RoundingJob, int);

template <DType kSource>
Kernel KernelFor(const RoundingJob& job) {
  const Preset preset = job.setting.scheme.preset;
  if (preset == Preset::kFp8) return RoundFp8<kSource>;
  if (IsMxfp4(preset)) return job.searches ? RoundMxfp4<kSource, true> : RoundMxfp4<kSource, false>;
  // Within these bounds Divider takes every step, and no quotient underflows and loses its sign.
  const float unit = job.setting.tensor_scale.value;
  if (!IsNvfp4(preset) || unit < 0x1p9F * Divider::kLeastStep || unit > 2) return nullptr;
  return job.searches ? RoundNvfp4<kSource, true> : RoundNvfp4<kSource, false>;
}

}  // namespace

bool TryMinifloats(const RoundingJob& job, cudaStream_t stream) {
  constexpr int64_t kMostDividers = 4096;
  const Kernel kernel = job.setting.source_type == DType::kFloat16
                            ? KernelFor<DType::kFloat16>(job)
                            : KernelFor<DType::kBFloat16>(job);
  const int64_t dividers = job.setting.scheme.preset == Preset::kFp8 ? job.groups() : 0;
  if (kernel == nullptr || dividers > kMostDividers) return false;
  kernel<<<job.n, kRowThreads, dividers * sizeof(Divider), stream>>>(
      job, static_cast<int>(job.k / kPieceSize));
  return true;
}

}  // namespace quantd::cuda::fast
