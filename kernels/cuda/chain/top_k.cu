// The k best of each row of scores, exactly, in one streaming pass and a little more.
//
//   lead     every chunk of up to 256 scores gets a key that none of its own exceeds: that of its
//   best
//            value at its first index
//   select   a block for each row finds the k chunks with the best keys. Each holds a score that
//            beats all of the other chunks', so the k best scores are among theirs.
//
// The second step scans a row's keys and then k chunks, so chunks are shorter where k is large.

#include <algorithm>
#include <bit>

#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/ptx.cuh"

namespace quantd::cuda {
namespace {

constexpr int kLaneScores = 8;
constexpr int kWarpScores = 32 * kLaneScores;
constexpr int kLeastChunkScores = 2 * kLaneScores;
constexpr int kLoadsInFlight = 4;
constexpr int kLeadWarps = 8;
constexpr int kLeadScores = kLeadWarps * kLoadsInFlight * kWarpScores;  // Of a block.
constexpr int kMostLeadRows = 32768;
constexpr int kSelectThreads = kMostRanked;

__device__ float MaxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

struct alignas(16) LaneScores {
  float values[kLaneScores];
};

// A bit for each of the kLaneScores columns from `column` that is in the range, and is allowed.
__device__ uint32_t AllowedBits(const RankArgs& args, int64_t row, int column) {
  if (column >= args.columns) return 0;
  const uint32_t inside = (1U << min(args.columns - column, kLaneScores)) - 1;
  if (args.mask == nullptr) return inside;
  return inside & args.mask[row * args.mask_pitch + (args.first_column + column) / 8];
}

// Chunks have 2^chunk_shift scores. One that allows none gets the key 0.
__global__ void __launch_bounds__(32 * kLeadWarps) LeadKernel(RankArgs args, int chunk_shift) {
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const int chunks = CeilDiv(args.columns, 1 << chunk_shift);
  const int first =
      static_cast<int>(blockIdx.x * kLeadScores + threadIdx.x / 32 * kLoadsInFlight * kWarpScores +
                       threadIdx.x % 32 * kLaneScores);
  for (int64_t row = blockIdx.y; row < args.m; row += gridDim.y) {
    const float* from = args.scores + row * args.columns;
    LaneScores scores[kLoadsInFlight] = {};
    uint32_t allowed[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int column = first + load * kWarpScores;
      allowed[load] = AllowedBits(args, row, column);
      if (args.columns % kLaneScores == 0 && column < args.columns) {
        scores[load] = *reinterpret_cast<const LaneScores*>(from + column);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        if (column + i < args.columns) scores[load].values[i] = from[column + i];
      }
    }
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      float best = -INFINITY;
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        if ((allowed[load] >> i) % 2 != 0) best = MaxOrNan(best, scores[load].values[i]);
      }
      const int column = first + load * kWarpScores;
      const RankKey key = RankKeyOf(best, args.first_column + column);
      uint32_t value = allowed[load] != 0 ? static_cast<uint32_t>(key >> 32) : 0;
      for (int lanes = 1; lanes * kLaneScores < 1 << chunk_shift; lanes *= 2) {
        value = max(value, __shfl_xor_sync(~0U, value, lanes));
      }
      if (column % (1 << chunk_shift) == 0 && column < args.columns) {
        args.scratch[row * chunks + (column >> chunk_shift)] =
            value != 0 ? RankKey{value} << 32 | static_cast<uint32_t>(key) : 0;
      }
    }
  }
}

// Keeps the k best of the keys that a block offers. All its threads make every call together.
class Selection {
 public:
  struct Shared {
    RankKey keys[4 * kMostRanked];  // A power of two that holds 2k keys and one round of offers.
    int count;
  };

  // Only keys above `floor` count.
  __device__ Selection(Shared& shared, int k, RankKey floor)
      : shared_(shared), k_(k), floor_(floor) {
    if (threadIdx.x == 0) shared_.count = 0;
    __syncthreads();
  }

  // Offers key_of(i) for each i below `count`.
  template <typename KeyOf>
  __device__ void Offer(int count, const KeyOf& key_of) {
    for (int first = 0; first < count; first += kLoadsInFlight * kSelectThreads) {
      RankKey keys[kLoadsInFlight];
#pragma unroll
      for (int load = 0; load < kLoadsInFlight; ++load) {
        const int i = first + load * kSelectThreads + static_cast<int>(threadIdx.x);
        keys[load] = i < count ? key_of(i) : 0;
      }
#pragma unroll 1
      for (int load = 0; load < kLoadsInFlight && first + load * kSelectThreads < count; ++load) {
        const RankKey key = keys[0];
#pragma unroll
        for (int i = 1; i < kLoadsInFlight; ++i) keys[i - 1] = keys[i];
        if (key > floor_) shared_.keys[atomicAdd(&shared_.count, 1)] = key;
        count_ += __syncthreads_count(key > floor_);
        if (count_ > max(2 * k_, 256)) Sort();
      }
    }
  }

  // Leaves the best keys, falling, at the front of the shared ones, and returns their number.
  __device__ int Sort() {
    RankKey* keys = shared_.keys;
    const int size = count_ <= 1 ? 1 : 1 << (32 - __clz(count_ - 1));
    for (int i = count_ + threadIdx.x; i < size; i += kSelectThreads) keys[i] = 0;
    count_ = min(count_, k_);
    if (threadIdx.x == 0) shared_.count = count_;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {  // A bitonic network.
      for (int distance = run / 2; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x; pair < size / 2; pair += kSelectThreads) {
          const int low = 2 * pair - (pair & (distance - 1));
          const RankKey first = keys[low];
          const RankKey second = keys[low + distance];
          if ((first < second) != ((low & run) == 0)) continue;
          keys[low] = second;
          keys[low + distance] = first;
        }
        // Up to a distance of 32, a warp meets only the keys that it had before.
        if (distance > 32 || (distance == 1 && (run >= 64 || run == size))) {
          __syncthreads();
        } else {
          __syncwarp();
        }
      }
    }
    if (count_ == k_) floor_ = keys[k_ - 1];
    return count_;
  }

 private:
  Shared& shared_;
  int k_;
  RankKey floor_;
  int count_ = 0;  // As the shared one, at each barrier.
};

__global__ void __launch_bounds__(kSelectThreads, 1) SelectKernel(RankArgs args, int chunk_shift) {
  __shared__ Selection::Shared shared;
  __shared__ int starts[kMostRanked];
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const int64_t row = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  const int chunks = CeilDiv(args.columns, 1 << chunk_shift);
  RankKey* best = args.best + row * args.k;
  const int earlier = args.has_earlier ? args.k : 0;
  const RankKey to_beat = earlier == 0 ? 0 : best[args.k - 1];

  Selection leaders(shared, args.k, to_beat);
  leaders.Offer(chunks, [&](int chunk) { return args.scratch[row * chunks + chunk]; });
  const int found = leaders.Sort();
  if (thread < found) starts[thread] = static_cast<int>(IndexOfKey(shared.keys[thread]));
  // With k chunks found, there are k scores as good as the last one's best.
  const RankKey floor = found == args.k ? (shared.keys[found - 1] >> 32 << 32) - 1 : 0;

  Selection scores(shared, args.k, max(floor, to_beat == 0 ? 0 : to_beat - 1));
  scores.Offer(earlier, [&](int i) { return best[i]; });
  scores.Offer(found << chunk_shift, [&](int i) {
    const int index = starts[i >> chunk_shift] + (i & ((1 << chunk_shift) - 1));
    const int column = index - args.first_column;
    const int bit = column % kLaneScores;
    if ((AllowedBits(args, row, column - bit) >> bit) % 2 == 0) return RankKey{0};
    return RankKeyOf(args.scores[row * args.columns + column], index);
  });
  const int kept = scores.Sort();
  if (thread >= args.k) return;
  const RankKey key = best[thread] = thread < kept ? shared.keys[thread] : 0;
  if (args.values == nullptr) return;
  StoreFloat(args.dtype, args.values, row * args.k + thread,
             key != 0 ? ValueOfKey(key) : -INFINITY);
  args.indices[row * args.k + thread] = key != 0 ? int64_t{IndexOfKey(key)} : -1;
}

}  // namespace

int64_t RankScratchBytes(int64_t m, int64_t columns) {
  return m * CeilDiv(columns, kLeastChunkScores) * int64_t{sizeof(RankKey)};
}

cudaError_t Rank(const RankArgs& args, const Launcher& launcher) {
  int chunk = kWarpScores;
  while (chunk > kLeastChunkScores && int64_t{args.k} * chunk > 2 * args.columns / chunk)
    chunk /= 2;
  const int shift = std::countr_zero(static_cast<unsigned>(chunk));
  const dim3 grid(CeilDiv(args.columns, kLeadScores), std::min(args.m, kMostLeadRows));
  const cudaError_t error = launcher.Launch(LeadKernel, grid, 32 * kLeadWarps, args, shift);
  if (error != cudaSuccess) return error;
  return launcher.Launch(SelectKernel, args.m, kSelectThreads, args, shift);
}

cudaError_t LoadRankKernels() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, LeadKernel);
  cudaFuncGetAttributes(&attributes, SelectKernel);
  return cudaGetLastError();
}

}  // namespace quantd::cuda
