// What the fast kernels of Quantize share. They round by our own rule, for dense schemes and 16-bit
// sources, at the pace of memory.
//
// That pace leaves some twenty instructions for a weight, its loss included. So Encoder::Code,
// EffectiveWeight and the fit of NVFP4's small groups are restated, in forms that give the same
// bits for less. A block takes a row, and a thread a piece at a time.

#pragma once

#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/half2.cuh"
#include "kernels/cuda/quantize/level_divider.h"
#include "kernels/cuda/quantize/row_block.cuh"

namespace quantd::cuda::fast {

inline constexpr int kResidentBlocks = 8;

struct Piece {
  uint32_t pairs[kPieceSize / 2];
};

__device__ inline Piece LoadPiece(const uint4* row, int index) {
  const uint4 first = __ldg(row + 2 * index);
  const uint4 second = __ldg(row + 2 * index + 1);
  return {{first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w}};
}

// Keeps the compiler from working an address out anew for each piece, to save its registers.
template <typename T>
__device__ T* KeepInRegister(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

template <DType kType>
__device__ float Largest(const Piece& piece) {
  using P = Half2<kType>;
  P largest = P{piece.pairs[0]}.Abs();
#pragma unroll
  for (int i = 1; i < kPieceSize / 2; ++i) largest = largest.Max(P{piece.pairs[i]}.Abs());
  return fmaxf(largest.At(0), largest.At(1));
}

template <DType kType>
__device__ void Widen(const Piece& piece, float (&values)[kPieceSize]) {
#pragma unroll
  for (int i = 0; i < kPieceSize; ++i) values[i] = Half2<kType>{piece.pairs[i / 2]}.At(i % 2);
}

__device__ inline LevelDivider DividerBy(float step) {
  return LevelDivider::By(step, Divider::By(step).reciprocal);
}

// RoundingJob::TrialSquares, for a group of `count` pieces.
template <Preset kPreset, DType kSource>
__device__ float TrialSquares(const uint4* group, int count, const rules::TrialLevels& levels) {
  rules::TrialSums sums;
#pragma unroll 1
  for (int index = 0; index < count; ++index) {
    float values[kPieceSize];
    Widen<kSource>(LoadPiece(group, index), values);
#pragma unroll
    for (const float value : values) {
      const float steps = value * levels.reciprocal_step;
      constexpr bool kE2m1 = CodeTypeOf(kPreset) == CodeType::kE2m1;
      sums.Add(steps, rules::Miss<kE2m1>(steps, levels.low, levels.high), /*importance=*/1);
    }
  }
  return rules::PenalizesShrinking(kPreset) ? sums.Penalized() : sums.misses;
}

// A copy of `job` whose rule and preset are known to the compiler.
template <typename Rule, Preset kPreset>
__device__ RoundingJob Specialized(RoundingJob job, DType scale_type) {
  job.rule = rules::Table::IndexOf<Rule>();
  job.setting.scheme.preset = kPreset;
  job.setting.scale_type = scale_type;
  return job;
}

// These return false, and launch nothing, for a case that they lack.
bool TryIntegers(const RoundingJob& job, cudaStream_t stream);
bool TryMinifloats(const RoundingJob& job, cudaStream_t stream);

}  // namespace quantd::cuda::fast
