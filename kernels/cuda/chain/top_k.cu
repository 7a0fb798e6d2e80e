// The k best of each row of scores, exactly, in one streaming pass and a little more.
//
//   lead     every chunk of 256 scores gets a key that none of its own exceeds: that of its best
//            value at its first index
//   select   a block for each row finds the k chunks with the best keys. Each holds a score that
//            beats all of the other chunks', so the k best scores are among theirs.
//
// The work of the second step does not grow with the row, but for a scan of the keys.

#include <algorithm>

#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/ptx.cuh"

namespace quantd::cuda {
namespace {

constexpr int kLaneScores = 8;
constexpr int kChunkScores = 32 * kLaneScores;
constexpr int kChunksInFlight = 4;
constexpr int kLeadWarps = 8;
constexpr int kLeadChunks = kLeadWarps * kChunksInFlight;  // Of a block.
constexpr int kMostLeadRows = 32768;
constexpr int kSelectThreads = kMostRanked;

__device__ float MaxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

struct alignas(16) LaneScores {
  float values[kLaneScores];
};

__global__ void __launch_bounds__(32 * kLeadWarps) LeadKernel(RankArgs args) {
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const int chunks = CeilDiv(args.columns, kChunkScores);
  const int first_chunk =
      static_cast<int>(blockIdx.x * kLeadWarps + threadIdx.x / 32) * kChunksInFlight;
  const int first = first_chunk * kChunkScores + static_cast<int>(threadIdx.x % 32) * kLaneScores;
  const bool whole = args.columns % kLaneScores == 0 &&
                     (first_chunk + kChunksInFlight) * kChunkScores <= args.columns;
  for (int64_t row = blockIdx.y; row < args.m; row += gridDim.y) {
    const int64_t start = row * args.columns + first;
    float best[kChunksInFlight];
#pragma unroll
    for (int chunk = 0; chunk < kChunksInFlight; ++chunk) best[chunk] = -INFINITY;
    if (whole) {
      LaneScores scores[kChunksInFlight];
#pragma unroll
      for (int chunk = 0; chunk < kChunksInFlight; ++chunk) {
        scores[chunk] =
            reinterpret_cast<const LaneScores*>(args.scores)[start / kLaneScores + 32 * chunk];
      }
#pragma unroll
      for (int i = 0; i < kChunksInFlight * kLaneScores; ++i) {
        float& of_chunk = best[i / kLaneScores];
        of_chunk = MaxOrNan(of_chunk, scores[i / kLaneScores].values[i % kLaneScores]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunksInFlight * kLaneScores; ++i) {
        const int offset = i / kLaneScores * kChunkScores + i % kLaneScores;
        if (first + offset >= args.columns) continue;
        float& of_chunk = best[i / kLaneScores];
        of_chunk = MaxOrNan(of_chunk, args.scores[start + offset]);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunksInFlight; ++i) {
      const int chunk = first_chunk + i;
      const RankKey key = RankKeyOf(best[i], args.first_column + chunk * kChunkScores);
      const uint32_t value = __reduce_max_sync(~0U, static_cast<uint32_t>(key >> 32));
      if (threadIdx.x % 32 == 0 && chunk < chunks) {
        args.scratch[row * chunks + chunk] = RankKey{value} << 32 | static_cast<uint32_t>(key);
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
    const auto fetch = [&](int i) { return i < count ? key_of(i) : RankKey{0}; };
    RankKey next = fetch(threadIdx.x);
    for (int first = 0; first < count; first += kSelectThreads) {
      const RankKey key = next;
      next = fetch(first + kSelectThreads + threadIdx.x);
      if (key > floor_) shared_.keys[atomicAdd(&shared_.count, 1)] = key;
      count_ += __syncthreads_count(key > floor_);
      if (count_ > max(2 * k_, 256)) Sort();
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
        __syncthreads();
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

__global__ void __launch_bounds__(kSelectThreads, 1) SelectKernel(RankArgs args) {
  __shared__ Selection::Shared shared;
  __shared__ int starts[kMostRanked];
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const int64_t row = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  const int chunks = CeilDiv(args.columns, kChunkScores);
  RankKey* best = args.best + row * args.k;
  const int earlier = args.first_column == 0 ? 0 : args.k;
  const RankKey to_beat = earlier == 0 ? 0 : best[args.k - 1];

  Selection leaders(shared, args.k, to_beat);
  leaders.Offer(chunks, [&](int chunk) { return args.scratch[row * chunks + chunk]; });
  const int found = leaders.Sort();
  if (thread < found) starts[thread] = static_cast<int>(IndexOfKey(shared.keys[thread]));
  // With k chunks found, there are k scores as good as the last one's best.
  const RankKey floor = found == args.k ? (shared.keys[found - 1] >> 32 << 32) - 1 : 0;

  Selection scores(shared, args.k, max(floor, to_beat == 0 ? 0 : to_beat - 1));
  scores.Offer(earlier, [&](int i) { return best[i]; });
  scores.Offer(found * kChunkScores, [&](int i) {
    const int index = starts[i / kChunkScores] + i % kChunkScores;
    const int column = index - args.first_column;
    if (column >= args.columns) return RankKey{0};
    return RankKeyOf(args.scores[row * args.columns + column], index);
  });
  const int kept = scores.Sort();
  if (thread >= args.k) return;
  const RankKey key = best[thread] = thread < kept ? shared.keys[thread] : 0;
  if (args.values == nullptr) return;
  StoreFloat(args.dtype, args.values, row * args.k + thread, ValueOfKey(key));
  args.indices[row * args.k + thread] = IndexOfKey(key);
}

}  // namespace

int64_t RankScratchBytes(int64_t m, int64_t columns) {
  return m * CeilDiv(columns, kChunkScores) * int64_t{sizeof(RankKey)};
}

cudaError_t Rank(const RankArgs& args, const Launcher& launcher) {
  const dim3 grid(CeilDiv(args.columns, kLeadChunks * kChunkScores),
                  std::min(args.m, kMostLeadRows));
  const cudaError_t error = launcher.Launch(LeadKernel, grid, 32 * kLeadWarps, args);
  return error != cudaSuccess ? error : launcher.Launch(SelectKernel, args.m, kSelectThreads, args);
}

cudaError_t LoadRankKernels() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, LeadKernel);
  cudaFuncGetAttributes(&attributes, SelectKernel);
  return cudaGetLastError();
}

}  // namespace quantd::cuda
