#include <algorithm>

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/limbs.h"
#include "kernels/cuda/gemm/row_pieces.cuh"

namespace quantd::cuda {
namespace {

// A token's largest magnitude goes into the top binade of float16 from which none rounds to
// infinity.
constexpr int kTopExponent = 14;
// Two float16 limbs keep this much of a float32. An error beyond it counts as lost.
constexpr float kRelativeError = 0x1p-22F;
// An element of y is sure if it is so many times what was lost, which then is under one roundoff.
constexpr float kSureMargin = 0x1p24F;
// Below this, float32 itself may have dropped bits that the unscaled numbers would have kept.
constexpr float kNearUnderflow = 0x1p-100F;

constexpr int kRepairThreads = 256;
constexpr int kRepairBlocks = 1024;  // Most find nothing to do.
constexpr int kLookedAtOnce = 4;
constexpr int kMostSplitThreads = kMostRowThreads / 2;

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
    StorePiece<kLimb>(out, Targets(limb), column, [&](int i) {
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
__global__ void __launch_bounds__(kMostSplitThreads, kGathers ? 1 : 2)
    SplitKernel(const __grid_constant__ ActivationArgs args, const LimbArgs limbs) {
  const int rows = BeginRows</*kMayScatter=*/false>(args);
  const Team team = Team::OfBlock();
#pragma unroll 1
  for (int token = blockIdx.x; token < rows; token += gridDim.x) {
    const RowPieces<kSource, kGathers> row(args, token, team);
    uint32_t largest = team.Largest(row.template LargestBits<false>());
    const bool finite = largest < kInfinityBits;
    if (!finite) largest = team.Largest(row.template LargestBits<true>());
    const int exponent = static_cast<int>(largest >> 23) - 127;
    const int shift = kLimb == DType::kFloat16 ? max(exponent - kTopExponent, -126) : 0;

    const uint32_t first_limb = token * limbs.limbs;  // PlanLaunch keeps it below kMaxRows.
    Operands out = args.operands;
    out.data = static_cast<uint16_t*>(out.data) +
               uint64_t{first_limb} * static_cast<uint32_t>(out.columns);
    float lost = 0;
    row.ForEach([&](int column, const Piece<kSource>& piece) {
      lost += WriteLimbs<kLimb>(piece, PowerOfTwo(-shift), limbs.limbs, out, column);
    });
    lost = SumInBlock(lost);
    if (threadIdx.x != 0) continue;
    const float factor = finite || !limbs.marks_nonfinite_rows ? PowerOfTwo(shift) : QuietNan();
#pragma unroll 1
    for (int limb = 0; limb < limbs.limbs; ++limb) {
      args.token_scales[first_limb + limb] = factor;
    }
    float least = limbs.may_overflow ? 0 : -1;
    if (lost > 0 || shift > 0) {
      least = fmaxf(lost * kSureMargin * limbs.largest_weight, kNearUnderflow) * factor;
      if (limbs.sieve_bounds != nullptr) limbs.sieve_bounds[token] = QuietNan();
    }
    limbs.least_sure_sums[token] = finite ? least : -1;
  }
}

// One element of x times the weight. The whole warp calls it, and gets the result.
__device__ float PlainSum(const SlabMatrix& w, const ActivationArgs& args, const RowSource& source,
                          int row) {
  const int64_t panel = row / w.layout.rows();
  float sum = 0;
#pragma unroll 1
  for (int slab = 0; slab < w.SlabCount(panel); ++slab) {
#pragma unroll 1
    for (int column = threadIdx.x % 32; column < w.layout.slab_codes(); column += 32) {
      const SlabOperand operand = ReadOperand(w, {panel, slab, row % w.layout.rows(), column});
      const int input = source.inputs.InputOf(operand.column);
      if (input < 0) continue;
      sum = fmaf(LoadFloat(args.rule.source, args.x, int64_t{source.token} * args.k + input),
                 operand.value, sum);
    }
  }
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0U, sum, step);
  return sum;
}

// Each lane of a warp looks at an element of a token's y, and all compute those that need it.
__device__ void Repair(const SlabMatrix& w, const ActivationArgs& args, const Epilogue& out,
                       int token, int row, bool is_sure) {
  for (uint32_t lanes = __ballot_sync(~0U, !is_sure); lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    const float sum = PlainSum(w, args, RowSource(args, token), __shfl_sync(~0U, row, lane));
    if (threadIdx.x % 32 == lane) RowWriter<1>(out, row).Write(token, {sum});
  }
}

__global__ void __launch_bounds__(kRepairThreads, 2)
    RepairKernel(const __grid_constant__ ActivationArgs args, const float* least_sure_sums,
                 const __grid_constant__ SlabMatrix w, const __grid_constant__ Epilogue epilogue) {
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const int tokens = args.routed.count != nullptr ? *args.routed.count : epilogue.m;
#pragma unroll 1
  for (int token = blockIdx.y; token < tokens; token += gridDim.y) {
    const float least = least_sure_sums[token];
    if (least < 0) continue;
    const int expert = args.routed.experts != nullptr ? args.routed.experts[token] : 0;
    const Epilogue out = epilogue.OfExpert(expert);
    constexpr int kBlockRows = kRepairThreads * kLookedAtOnce;
#pragma unroll 1
    for (int first = blockIdx.x * kBlockRows; first < out.n; first += gridDim.x * kBlockRows) {
      uint32_t unsure = 0;
#pragma unroll
      for (int i = 0; i < kLookedAtOnce; ++i) {
        const int row = first + i * kRepairThreads + threadIdx.x;
        if (row >= out.n || out.sieve.HasDropped(token, row)) continue;
        const float y = LoadFloat(out.dtype, out.y, int64_t{token} * out.n + row);
        const float channel = out.channel_scales != nullptr ? out.channel_scales[row] : 1;
        if (!IsFinite(y) || fabsf(y) < least * fabsf(channel * out.alpha)) unsure |= 1U << i;
      }
#pragma unroll 1
      for (int i = 0; i < kLookedAtOnce; ++i) {
        Repair(w.OfExpert(expert), args, out, token, first + i * kRepairThreads + threadIdx.x,
               (unsure >> i) % 2 == 0);
      }
    }
  }
}

template <DType kSource, DType kLimb>
cudaError_t Split(const ActivationArgs& args, const LimbArgs& limbs, Launcher launcher) {
  const int pieces = args.operands.columns / kPiece;
  return LaunchOnRows(
      MustGather(args) ? SplitKernel<kSource, kLimb, true> : SplitKernel<kSource, kLimb, false>,
      std::min(args.m, kMostRowBlocks), std::min(RoundUp(pieces, 32), kMostSplitThreads), launcher,
      args, limbs);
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

cudaError_t RepairLimbSums(const ActivationArgs& args, const LimbArgs& limbs, const SlabMatrix& w,
                           const Epilogue& epilogue, Launcher launcher) {
  const int down = std::min(epilogue.m, kRepairBlocks);
  const int across =
      std::min(CeilDiv(epilogue.n, kRepairThreads * kLookedAtOnce), kRepairBlocks / down);
  return launcher.Launch(RepairKernel, dim3(across, down), kRepairThreads, args,
                         limbs.least_sure_sums, w, epilogue);
}

}  // namespace quantd::cuda
