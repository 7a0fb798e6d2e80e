// What the kernels share that give each row to one block of threads.

#pragma once

#include "ops/quantize_job.h"

namespace quantd::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
inline constexpr int kRowThreads = kLossLanes;
inline constexpr int kRowWarps = kRowThreads / kWarpSize;

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int Lane() { return Thread() % kWarpSize; }
__device__ inline int Warp() { return Thread() / kWarpSize; }

// Of numbers that are neither negative nor NaN, which order as their bits do.
__device__ inline float LargestInWarp(float value) {
  return BitsToFloat(__reduce_max_sync(kWholeWarp, FloatToBits(fabsf(value))));
}

// The same for the block. A barrier must come between two calls.
__device__ inline float LargestInBlock(float value) {
  __shared__ float of_warp[kRowWarps];
  value = LargestInWarp(value);
  if (Lane() == 0) of_warp[Warp()] = value;
  __syncthreads();
  return LargestInWarp(of_warp[Lane() % kRowWarps]);
}

// The best trial of a team of kTrials threads, each of which has made one. The whole warp calls it.
__device__ inline int BestOfTeam(float squares, const rules::TrialLevels& levels) {
  const auto of_trial = [](float value, int from) {
    return __shfl_sync(kWholeWarp, value, from, rules::kTrials);
  };
  const float cost =
      rules::TrialCost(squares, levels.reciprocal_step, of_trial(levels.reciprocal_step, 0));
  return rules::BestTrial([&](int other) { return of_trial(cost, other); });
}

// Adds up the threads' lanes in the order of FoldLanes. A barrier must come between two calls.
__device__ inline void StoreRowLoss(RowLoss loss, RowLoss* to) {
  static_assert(kRowWarps == 4);
  struct Sums {
    double error_squares, source_squares;
    float largest_error;
    int32_t dropped_nonzeros;
  };
  __shared__ Sums of_warp[kRowWarps];
  // After the first step, even lanes carry the one sum and odd lanes the other.
  const bool odd = Lane() % 2 != 0;
  double sum = (odd ? loss.source_squares : loss.error_squares) +
               __shfl_xor_sync(kWholeWarp, odd ? loss.error_squares : loss.source_squares, 1);
#pragma unroll
  for (int distance = 2; distance < kWarpSize; distance *= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  const float largest = LargestInWarp(loss.largest_error);
  const int32_t dropped = __reduce_add_sync(kWholeWarp, loss.dropped_nonzeros);
  Sums& own = of_warp[Warp()];
  if (Lane() == 1) own.source_squares = sum;
  if (Lane() == 0) {
    own.error_squares = sum;
    own.largest_error = largest;
    own.dropped_nonzeros = dropped;
  }
  __syncthreads();
  if (Thread() != 0) return;
  const auto merged = [](const RowLoss& first, const RowLoss& second) {
    RowLoss both = first;
    both.Merge(second);
    return both;
  };
  const auto at = [](int warp) {
    const Sums& sums = of_warp[warp];
    return RowLoss{sums.error_squares, sums.source_squares, sums.largest_error,
                   sums.dropped_nonzeros};
  };
  *to = merged(merged(at(0), at(1)), merged(at(2), at(3)));
}

}  // namespace quantd::cuda
