// A block quantizes a row in up to four passes, of which the later ones find it in the cache:
//
//   measure   teams of threads find each group's range
//   search    for mse and gptq, a team for each group and a thread for each trial
//   fit       a thread for each group stores its parameters, and leaves an encoder in scratch
//   store     a thread for each piece stores its codes, and sums what they lost
//
// A barrier must come between two passes. It makes the threads' stores to global memory visible to
// the rest of the block.

#pragma once

#include <cfloat>

#include "kernels/cuda/quantize/row_block.cuh"

namespace quantd::cuda {

inline constexpr int kResidentBlocks = 4;  // Leaves a thread 128 registers, so that none spill.
// The lanes that measure one group, unless it is the whole row. 16 is the smallest group.
inline constexpr int kTeamSize = 16;

struct GroupScratch {
  rules::Range range;
  rules::Encoder encoder;
};

__device__ inline void MeasureGroups(const RoundingJob& job, int64_t row, int groups,
                                     GroupScratch* scratch) {
  const int team_size = groups == 1 ? kWarpSize : kTeamSize;
  const int rank = Thread() % team_size;
  // Teams without a group still take part in the shuffles.
  for (int first = 0; first < groups; first += kRowThreads / team_size) {
    const int group = first + Thread() / team_size;
    const int64_t begin = group < groups ? job.GroupStart(group) : 0;
    const int64_t end = group < groups ? job.GroupStart(group + 1) : 0;
    float low = FLT_MAX;
    float high = -FLT_MAX;
    for (int64_t i = begin + rank; i < end; i += team_size) {
      const float weight = job.Kept(row, job.Member(i));
      low = fminf(low, weight);
      high = fmaxf(high, weight);
    }
    for (int distance = team_size / 2; distance > 0; distance /= 2) {
      low = fminf(low, __shfl_xor_sync(kWholeWarp, low, distance));
      high = fmaxf(high, __shfl_xor_sync(kWholeWarp, high, distance));
    }
    if (group < groups && rank == 0) {
      scratch[group].range = begin < end ? rules::Range{low, high} : rules::Range{};
    }
  }
}

// `importance` is that of RoundingJob::TrialSquares.
__device__ inline void SearchGroups(const RoundingJob& job, int64_t row, int groups,
                                    const float* importance, GroupScratch* scratch) {
  const int trial = Thread() % rules::kTrials;
  // Teams without a group still take part in the shuffles.
  for (int first = 0; first < groups; first += kRowThreads / rules::kTrials) {
    const int group = first + Thread() / rules::kTrials;
    const rules::Range range = group < groups ? scratch[group].range : rules::Range{};
    const rules::TrialLevels levels = job.Trial(range, trial);
    const float squares = group < groups ? job.TrialSquares(row, group, levels, importance) : 0;
    const int best = BestOfTeam(squares, levels);
    __syncwarp();  // The whole team has read the range.
    if (group < groups && trial == best) {
      scratch[group].range = rules::TrialRange(range, rules::TrialFactor(job.setting, best));
    }
  }
}

__device__ inline void FitGroups(const RoundingJob& job, int64_t row, int groups,
                                 GroupScratch* scratch) {
  float channel_scale = 0;
  for (int group = Thread(); group < groups; group += kRowThreads) {
    channel_scale = fmaxf(channel_scale, job.ChannelScaleFor(scratch[group].range));
  }
  channel_scale = LargestInBlock(channel_scale);
  for (int group = Thread(); group < groups; group += kRowThreads) {
    scratch[group].encoder = job.FitGroup(row, group, scratch[group].range, channel_scale);
  }
}

// A weight gets code_of(column, group, kept).
template <typename CodeOf>
__device__ void StoreRow(const RoundingJob& job, int64_t row, const CodeOf& code_of) {
  const QuantizedView w = job.View();
  RowLoss loss;
  for (int64_t first = Thread() * kPieceSize; first < job.k; first += kRowThreads * kPieceSize) {
    PieceLoss piece;
    const auto encode = [&](int64_t column) {
      const int64_t group = GroupOf(w, column);
      const float kept = job.Kept(row, column);
      const uint32_t code = code_of(column, group, kept);
      piece.Add(job.Source(row, column), kept,
                EffectiveWeight(w, row, code, ParamsOf(w, row, group)), job.loss_unit);
      return code;
    };
#pragma unroll 1
    for (int64_t column = first; column < first + kPieceSize && column < job.k; column += 2) {
      const uint32_t even = encode(column);
      job.StorePair(row, column, even, column + 1 < job.k ? encode(column + 1) : 0);
    }
    loss.Add(piece);
  }
  StoreRowLoss(loss, job.losses + row);
}

}  // namespace quantd::cuda
