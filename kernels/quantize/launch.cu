// Quantize and Dequantize on the GPU: one kernel each, for every scheme, rule and type. They only
// share out the work. The arithmetic is that of job.h and decode.h, which is why the bits are the
// host's.
//
// A warp quantizes a row in three passes, of which the later ones find it in the cache:
//
//   measure   teams of lanes find each group's range
//   fit       a lane for each group stores its parameters, and leaves an encoder in scratch
//   encode    a lane for each pair of columns stores their codes, and sums what they lost

#include <algorithm>
#include <cfloat>

#include "kernels/quantize/launch.h"

namespace quantd::cuda {
namespace {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;
constexpr int kBlockWarps = 4;
constexpr int kBlockThreads = kBlockWarps * kWarpSize;
constexpr int kResidentBlocks = 4;  // Leaves a thread 128 registers, so that none spill.
constexpr int64_t kMaxBlocks = 2048;
// The lanes that measure one group, unless it is the whole row. 16 is the smallest group.
constexpr int kTeamSize = 16;
// Dequantize gives a warp this many columns of a row at a time.
constexpr int kStripColumns = 1024;

static_assert(kLossLanes == 2 * kWarpSize, "a lane sums the even and the odd column of its pairs");

struct GroupScratch {
  rules::Range range;
  rules::Encoder encoder;
};

int BlocksFor(int64_t warp_tasks) {
  return static_cast<int>(std::min(CeilDiv(warp_tasks, kBlockWarps), kMaxBlocks));
}

__device__ int Lane() { return static_cast<int>(threadIdx.x) % kWarpSize; }
__device__ int Warp() {
  return static_cast<int>(blockIdx.x * kBlockWarps + threadIdx.x / kWarpSize);
}
__device__ int WarpCount() { return static_cast<int>(gridDim.x) * kBlockWarps; }

__device__ void MeasureGroups(const RoundingJob& job, int64_t row, int groups,
                              GroupScratch* scratch) {
  const int team_size = groups == 1 ? kWarpSize : kTeamSize;
  const int rank = Lane() % team_size;
  // Teams without a group still take part in the shuffles.
  for (int first = 0; first < groups; first += kWarpSize / team_size) {
    const int group = first + Lane() / team_size;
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

__device__ void FitGroups(const RoundingJob& job, int64_t row, int groups, GroupScratch* scratch) {
  float channel_scale = 0;
  for (int group = Lane(); group < groups; group += kWarpSize) {
    channel_scale = fmaxf(channel_scale, job.ChannelScaleFor(scratch[group].range));
  }
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    channel_scale = fmaxf(channel_scale, __shfl_xor_sync(kWholeWarp, channel_scale, distance));
  }
  for (int group = Lane(); group < groups; group += kWarpSize) {
    scratch[group].encoder = job.FitGroup(row, group, scratch[group].range, channel_scale);
  }
}

// Lane 0 gets the sum, in the order of FoldLanes.
__device__ RowLoss FoldWarp(RowLoss loss) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    loss.Merge({__shfl_xor_sync(kWholeWarp, loss.error_squares, distance),
                __shfl_xor_sync(kWholeWarp, loss.source_squares, distance),
                __shfl_xor_sync(kWholeWarp, loss.largest_error, distance),
                __shfl_xor_sync(kWholeWarp, loss.dropped_nonzeros, distance)});
  }
  return loss;
}

__device__ void EncodeRow(const RoundingJob& job, int64_t row, const GroupScratch* scratch) {
  const QuantizedView w = job.View();
  const auto encode = [&](int64_t column, RowLoss& loss) {
    const int64_t group = GroupOf(w, column);
    const float kept = job.Kept(row, column);
    const uint32_t code = job.Code(scratch[group].encoder, kept);
    loss.Add(job.Source(row, column), kept, Dequantized(w, row, code, ParamsOf(w, row, group)));
    return code;
  };
  RowLoss even;
  RowLoss odd;
  for (int64_t column = 2 * Lane(); column < job.k; column += 2 * kWarpSize) {
    const uint32_t first = encode(column, even);
    const uint32_t second = column + 1 < job.k ? encode(column + 1, odd) : 0;
    job.StorePair(row, column, first, second);
  }
  RowLoss loss = FoldWarp(even);
  loss.Merge(FoldWarp(odd));
  if (Lane() == 0) job.losses[row] = loss;
}

__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    RoundingKernel(const __grid_constant__ RoundingJob job, GroupScratch* all_scratch) {
  const int groups = static_cast<int>(job.groups());
  GroupScratch* scratch = all_scratch + int64_t{Warp()} * groups;
  // Each barrier makes the lanes' stores to global memory visible to the rest of the warp.
  for (int64_t row = Warp(); row < job.n; row += WarpCount()) {
    MeasureGroups(job, row, groups, scratch);
    __syncwarp();
    FitGroups(job, row, groups, scratch);
    __syncwarp();
    EncodeRow(job, row, scratch);
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    DequantizeKernel(const __grid_constant__ QuantizedView w, DType dtype, void* out) {
  const int64_t strips = CeilDiv(w.k, kStripColumns);
  for (int64_t task = Warp(); task < w.n * strips; task += WarpCount()) {
    const int64_t row = task / strips;
    const int64_t begin = task % strips * kStripColumns;
    const int64_t end = begin + kStripColumns < w.k ? begin + kStripColumns : w.k;
    for (int64_t column = begin + Lane(); column < end; column += kWarpSize) {
      StoreFloat(dtype, out, row * w.k + column, DequantizedAt(w, row, column));
    }
  }
}

}  // namespace

int64_t RoundingScratchBytes(const RoundingJob& job) {
  const int64_t warps = std::min(job.n, kMaxBlocks * kBlockWarps);
  return warps * job.groups() * int64_t{sizeof(GroupScratch)};
}

cudaError_t LaunchRounding(const RoundingJob& job, void* scratch, cudaStream_t stream) {
  RoundingKernel<<<BlocksFor(job.n), kBlockThreads, 0, stream>>>(
      job, static_cast<GroupScratch*>(scratch));
  return cudaGetLastError();
}

cudaError_t LaunchDequantize(const QuantizedView& w, DType dtype, void* out, cudaStream_t stream) {
  const int blocks = BlocksFor(w.n * CeilDiv(w.k, kStripColumns));
  DequantizeKernel<<<blocks, kBlockThreads, 0, stream>>>(w, dtype, out);
  return cudaGetLastError();
}

}  // namespace quantd::cuda
