#include <algorithm>

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/limbs.h"
#include "kernels/cuda/gemm/row_pieces.cuh"
#include "kernels/cuda/plan/kernel_table.h"

namespace quantd::cuda {
namespace {

// A token's largest magnitude goes into the top binade of float16 from which none rounds to
// infinity. The second limb is enlarged to the same range.
constexpr int kTopExponent = 14;
constexpr float kFloat16Boost = 0x1p11F;
// Two float16 limbs keep this much of a float32. An error beyond it counts as lost.
constexpr float kRelativeError = 0x1p-22F;
// A sum is sure if it is so many times what was lost. That costs 8 of the bound's roundoffs.
constexpr float kSureMargin = 0x1p21F;
// Below this, float32 itself may have dropped bits that the unscaled numbers would have kept.
constexpr float kNearUnderflow = 0x1p-100F;

constexpr int kAddThreads = 256;
constexpr int kQuad = 4;
constexpr int kMostGridRows = 65535;

__device__ float PowerOfTwo(int exponent) { return BitsToFloat((exponent + 127) << 23); }

// In the same order for any number of rows. Only thread 0 gets the result.
__device__ float SumInBlock(float value) {
  __shared__ float of_warp[kMostRowThreads / 32];
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : 0;
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

// Bfloat16 has the range of float32, so it needs no scale. Cutting off cannot overflow, as rounding
// could, and three cuts leave nothing.
template <DType kLimb>
__device__ float LeadingLimb(float value) {
  if constexpr (kLimb == DType::kFloat16) return RoundTo(kLimb, value);
  return IsFinite(value) ? BitsToFloat(FloatToBits(value) & 0xFFFF0000) : value;
}

// Writes the first rows of `out`. Returns the magnitude that the limbs lose.
template <DType kLimb, DType kSource>
__device__ float WriteLimbs(const Piece<kSource>& piece, float scale, int limbs,
                            const Operands& out, int column) {
  constexpr float kBoost = kLimb == DType::kFloat16 ? kFloat16Boost : 1;
  float rest[kPiece];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) rest[i] = piece[i] * scale;
  float unboost = 1;
#pragma unroll 1
  for (int limb = 0; limb < limbs; ++limb) {
    StorePiece<kLimb>(out, limb, column, [&](int i) {
      const float leading = LeadingLimb<kLimb>(rest[i]);
      rest[i] = IsFinite(leading) ? (rest[i] - leading) * kBoost : 0;
      return leading;
    });
    unboost *= 1 / kBoost;
  }
  float lost = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    const float whole = fabsf(piece[i] * scale);
    const float error = fabsf(rest[i]) * unboost;
    if (error > whole * kRelativeError) lost += error;
    if (kLimb == DType::kFloat16 && whole < kNearUnderflow && piece[i] != 0) lost += kNearUnderflow;
  }
  return lost;
}

template <DType kSource, DType kLimb, bool kGathers>
__global__ void __launch_bounds__(kMostRowThreads)
    SplitKernel(const ActivationArgs args, const LimbArgs limbs) {
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
#pragma unroll 1
  for (int token = blockIdx.x; token < args.m; token += gridDim.x) {
    const RowPieces<kSource, kGathers> row(args, token);
    uint32_t largest = LargestInBlock(row.template LargestBits<false>());
    const bool finite = largest < kInfinityBits;
    if (!finite) largest = LargestInBlock(row.template LargestBits<true>());
    const int exponent = static_cast<int>(largest >> 23) - 127;
    const int shift = kLimb == DType::kFloat16 ? max(exponent - kTopExponent, -126) : 0;

    Operands out = args.operands;  // The rows of all limbs can be too many for an int.
    out.data = static_cast<uint16_t*>(out.data) + int64_t{token} * limbs.limbs * out.columns;
    float lost = 0;
    row.ForEach([&](int column, const Piece<kSource>& piece) {
      lost += WriteLimbs<kLimb>(piece, PowerOfTwo(-shift), limbs.limbs, out, column);
    });
    lost = SumInBlock(lost);
    if (threadIdx.x != 0) continue;
    LimbScale scale{PowerOfTwo(shift), -1};
    if (shift > 0) scale.least_sure_sum = kNearUnderflow;
    if (lost > 0) {
      scale.least_sure_sum = fmaxf(lost * kSureMargin * limbs.largest_weight, kNearUnderflow);
    }
    if (!finite) scale.least_sure_sum = QuietNan();
    if (!finite && limbs.marks_nonfinite_rows) scale.factor = QuietNan();
    limbs.scales[token] = scale;
  }
}

// One element of x times the weight. The whole warp calls it, and gets the result.
__device__ float PlainSum(const SlabMatrix& w, const ActivationArgs& args, int token, int row) {
  const SlabSource source{.order = args.order, .columns = args.ordered_columns};
  const int64_t panel = row / w.layout.rows();
  float sum = 0;
#pragma unroll 1
  for (int slab = 0; slab < w.SlabCount(panel); ++slab) {
#pragma unroll 1
    for (int column = threadIdx.x % 32; column < w.layout.slab_codes(); column += 32) {
      const SlabOperand operand = ReadOperand(w, {panel, slab, row % w.layout.rows(), column});
      const int input = source.InputOf(operand.column);
      if (input < 0) continue;
      sum = fmaf(LoadFloat(args.rule.source, args.x, int64_t{token} * args.k + input),
                 operand.value, sum);
    }
  }
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0U, sum, step);
  return sum;
}

// Zeros from `n` on.
__device__ float4 LoadQuad(const float* values, int row, int n) {
  if (n % kQuad == 0 && row < n) return *reinterpret_cast<const float4*>(values + row);
  const auto at = [&](int i) { return row + i < n ? values[row + i] : 0; };
  return {at(0), at(1), at(2), at(3)};
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kAddBlocks = 2;  // With more on a multiprocessor, it would spill.
#else
constexpr int kAddBlocks = 4;
#endif

// A thread takes four rows of the weight.
__global__ void __launch_bounds__(kAddThreads, kAddBlocks)
    AddKernel(const LimbSums sums, const __grid_constant__ ActivationArgs args,
              const LimbArgs limbs, const __grid_constant__ SlabMatrix w,
              const __grid_constant__ Epilogue epilogue) {
  ptx::LetNextKernelStart();
  const int row = (blockIdx.x * kAddThreads + threadIdx.x) * kQuad;
  const float unboost = args.operands.dtype == DType::kFloat16 ? 1 / kFloat16Boost : 1;
  ptx::WaitForPreviousKernel();
  const RowWriter<kQuad> writer(epilogue, row);
#pragma unroll 1
  for (int place = blockIdx.y; place < sums.tokens; place += gridDim.y) {
    const int token = sums.first_token + place;
    const LimbScale scale = limbs.scales[token];
    float total[kQuad] = {};
#pragma unroll
    for (int limb = kMostLimbs - 1; limb >= 0; --limb) {
      if (limb >= limbs.limbs) continue;
      const float4 quad =
          LoadQuad(sums.sums + (int64_t{place} * limbs.limbs + limb) * epilogue.n, row, epilogue.n);
      const float parts[kQuad] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) total[i] = fmaf(total[i], unboost, parts[i]);
    }

    uint32_t unsure = 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const bool is_sure = IsFinite(total[i]) && fabsf(total[i]) > scale.least_sure_sum;
      if (!is_sure && !isnan(scale.least_sure_sum) && row + i < epilogue.n) unsure |= 1U << i;
      total[i] *= scale.factor;
    }
    while (const uint32_t lanes = __ballot_sync(~0U, unsure != 0)) {
      const int lane = __ffs(lanes) - 1;
      const int first = __ffs(unsure) - 1;
      const float sum = PlainSum(w, args, token, __shfl_sync(~0U, row + first, lane));
      if (threadIdx.x % 32 != lane) continue;
      unsure &= unsure - 1;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (i == first) total[i] = sum;
      }
    }
    writer.Write(token, total);
  }
}

template <DType kSource, DType kLimb>
cudaError_t Split(const ActivationArgs& args, const LimbArgs& limbs, Launcher launcher) {
  const int pieces = args.operands.columns / kPiece;
  return LaunchOnRows(
      MustGather(args) ? SplitKernel<kSource, kLimb, true> : SplitKernel<kSource, kLimb, false>,
      std::min(args.m, kMostRowBlocks), std::min(RoundUp(pieces, 32), kMostRowThreads / 2),
      launcher, args, limbs);
}

}  // namespace

cudaError_t SplitIntoLimbs(const ActivationArgs& args, const LimbArgs& limbs, Launcher launcher) {
  using enum DType;
  const bool is_wide = args.rule.source == kFloat32;
  if (args.operands.dtype == kFloat16) {
    return (is_wide ? Split<kFloat32, kFloat16> : Split<kBFloat16, kFloat16>)(args, limbs,
                                                                              launcher);
  }
  return (is_wide ? Split<kFloat32, kBFloat16> : Split<kFloat16, kBFloat16>)(args, limbs, launcher);
}

cudaError_t AddLimbSums(const LimbSums& sums, const ActivationArgs& args, const LimbArgs& limbs,
                        const SlabMatrix& w, const Epilogue& epilogue, Launcher launcher) {
  const dim3 grid(CeilDiv(epilogue.n, kAddThreads * kQuad), std::min(sums.tokens, kMostGridRows));
  return launcher.Launch(AddKernel, grid, kAddThreads, sums, args, limbs, w, epilogue);
}

}  // namespace quantd::cuda
