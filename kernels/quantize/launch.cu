// Quantize and Dequantize on the GPU, for every scheme, rule, type and shape; the common cases have
// faster kernels of their own. These only share out the work. The arithmetic is that of job.h and
// decode.h, which is why the bits are the host's.
//
// A block quantizes a row in up to four passes, of which the later ones find it in the cache:
//
//   measure   teams of threads find each group's range
//   search    for the method mse, a team for each group and a thread for each trial
//   fit       a thread for each group stores its parameters, and leaves an encoder in scratch
//   encode    a thread for each piece stores its codes, and sums what they lost

#include <algorithm>
#include <cfloat>

#include "kernels/quantize/launch.h"
#include "kernels/quantize/row_block.cuh"

namespace quantd::cuda {
namespace {

constexpr int kResidentBlocks = 4;  // Leaves a thread 128 registers, so that none spill.
constexpr int64_t kMaxBlocks = 1024;
// The lanes that measure one group, unless it is the whole row. 16 is the smallest group.
constexpr int kTeamSize = 16;
// Dequantize gives a warp this many columns of a row at a time.
constexpr int kStripColumns = 1024;

struct GroupScratch {
  rules::Range range;
  rules::Encoder encoder;
};

__device__ void MeasureGroups(const RoundingJob& job, int64_t row, int groups,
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

__device__ void SearchGroups(const RoundingJob& job, int64_t row, int groups,
                             GroupScratch* scratch) {
  const int trial = Thread() % rules::kTrials;
  const auto of_trial = [](float value, int from) {
    return __shfl_sync(kWholeWarp, value, from, rules::kTrials);
  };
  // Teams without a group still take part in the shuffles.
  for (int first = 0; first < groups; first += kRowThreads / rules::kTrials) {
    const int group = first + Thread() / rules::kTrials;
    const rules::Range range = group < groups ? scratch[group].range : rules::Range{};
    const rules::TrialLevels levels = job.Trial(range, trial);
    const float squares = group < groups ? job.TrialSquares(row, group, levels) : 0;
    const float cost =
        rules::TrialCost(squares, levels.reciprocal_step, of_trial(levels.reciprocal_step, 0));
    const int best = rules::BestTrial([&](int other) { return of_trial(cost, other); });
    __syncwarp();  // The whole team has read the range.
    if (group < groups && trial == best) {
      scratch[group].range = rules::TrialRange(range, rules::TrialFactor(job.setting.scheme, best));
    }
  }
}

__device__ void FitGroups(const RoundingJob& job, int64_t row, int groups, GroupScratch* scratch) {
  float channel_scale = 0;
  for (int group = Thread(); group < groups; group += kRowThreads) {
    channel_scale = fmaxf(channel_scale, job.ChannelScaleFor(scratch[group].range));
  }
  channel_scale = LargestInBlock(channel_scale);
  for (int group = Thread(); group < groups; group += kRowThreads) {
    scratch[group].encoder = job.FitGroup(row, group, scratch[group].range, channel_scale);
  }
}

__device__ void EncodeRow(const RoundingJob& job, int64_t row, const GroupScratch* scratch) {
  const QuantizedView w = job.View();
  RowLoss loss;
  for (int64_t first = Thread() * kPieceSize; first < job.k; first += kRowThreads * kPieceSize) {
    PieceLoss piece;
    const auto encode = [&](int64_t column) {
      const int64_t group = GroupOf(w, column);
      const float kept = job.Kept(row, column);
      const uint32_t code = job.Code(scratch[group].encoder, kept);
      piece.Add(job.Source(row, column), kept, Dequantized(w, row, code, ParamsOf(w, row, group)),
                job.loss_unit);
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

__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    RoundingKernel(const __grid_constant__ RoundingJob job, GroupScratch* all_scratch) {
  const int groups = static_cast<int>(job.groups());
  GroupScratch* scratch = all_scratch + int64_t{blockIdx.x} * groups;
  // Each barrier makes the threads' stores to global memory visible to the rest of the block.
  for (int64_t row = blockIdx.x; row < job.n; row += gridDim.x) {
    MeasureGroups(job, row, groups, scratch);
    __syncthreads();
    if (job.searches) {
      SearchGroups(job, row, groups, scratch);
      __syncthreads();
    }
    FitGroups(job, row, groups, scratch);
    __syncthreads();
    EncodeRow(job, row, scratch);
  }
}

__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    DequantizeKernel(const __grid_constant__ QuantizedView w, DType dtype, void* out) {
  const int64_t strips = CeilDiv(w.k, kStripColumns);
  for (int64_t task = blockIdx.x * kRowWarps + Warp(); task < w.n * strips;
       task += gridDim.x * kRowWarps) {
    const int64_t row = task / strips;
    const int64_t begin = task % strips * kStripColumns;
    const int64_t end = begin + kStripColumns < w.k ? begin + kStripColumns : w.k;
    for (int64_t column = begin + Lane(); column < end; column += kWarpSize) {
      StoreFloat(dtype, out, row * w.k + column, DequantizedAt(w, row, column));
    }
  }
}

}  // namespace

int64_t RoundingScratchBytes(int64_t n, int64_t groups) {
  return std::min(n, kMaxBlocks) * groups * int64_t{sizeof(GroupScratch)};
}

cudaError_t LaunchRounding(const RoundingJob& job, void* scratch, cudaStream_t stream) {
  if (job.searches || !TryFastRounding(job, stream)) {
    RoundingKernel<<<std::min(job.n, kMaxBlocks), kRowThreads, 0, stream>>>(
        job, static_cast<GroupScratch*>(scratch));
  }
  return cudaGetLastError();
}

cudaError_t LaunchDequantize(const QuantizedView& w, DType dtype, void* out, cudaStream_t stream) {
  if (!TryFastDequantize(w, dtype, out, stream)) {
    const int64_t blocks = CeilDiv(w.n * CeilDiv(w.k, kStripColumns), kRowWarps);
    DequantizeKernel<<<std::min(blocks, 2 * kMaxBlocks), kRowThreads, 0, stream>>>(w, dtype, out);
  }
  return cudaGetLastError();
}

}  // namespace quantd::cuda
