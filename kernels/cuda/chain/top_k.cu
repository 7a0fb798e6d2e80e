// The k best of each row of scores, exactly, in one streaming pass and a little more.
//
//   lead     every chunk of up to 256 scores gets a lead: its best value. With the chunk's first
//            index, that makes a key which none of its own exceeds.
//   select   a block for each row finds the k chunks with the best keys. Each holds a score that
//            beats all of the other chunks', so the k best scores are among theirs.
//
// The second step scans a row's leads and then k chunks, so chunks are shorter where k is large.
// It selects by radix, and sorts only once, after the last range. Each range leaves a bound for the
// next, which few of that one's chunks reach. With a sieve, the GEMM does not even write the rest.

#include <algorithm>
#include <bit>

#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/epilogue.h"
#include "kernels/cuda/common/ptx.cuh"

namespace quantd::cuda {
namespace {

constexpr int kLaneScores = 8;
constexpr int kWarpScores = 32 * kLaneScores;
constexpr int kLeastChunkScores = 2 * kLaneScores;
constexpr int kLeadLoads = 4;  // That a thread has in flight.
constexpr int kLeadWarps = 8;
constexpr int kLeadScores = kLeadWarps * kLeadLoads * kWarpScores;  // Of a block.
constexpr int kMostLeadRows = 32768;
constexpr int kSelectLoads = 8;
constexpr int kMostSelectThreads = 1024;
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
// A block of the most threads fills a multiprocessor, and mostly waits. With more rows than this,
// blocks have a thread for each digit, so that several share one.
constexpr int kMostRowsOfLargeBlocks = 256;

// The upper half of a RankKey; 0 for a chunk that allows no score.
using Lead = uint32_t;

// The two parts of RankArgs::scratch.
__device__ RankKey* Bounds(const RankArgs& args) { return args.scratch; }
__device__ Lead* LeadsOf(const RankArgs& args, int64_t row, int chunks) {
  return reinterpret_cast<Lead*>(args.scratch + args.m) + row * chunks;
}

__device__ float MaxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

struct alignas(16) LaneScores {
  float values[kLaneScores];
};

// The byte of the mask that has the bit of `column`, which is in the range.
__device__ uint32_t MaskByte(const RankArgs& args, int64_t row, int column) {
  if (args.mask == nullptr) return 0xFF;
  return args.mask[row * args.mask_pitch + static_cast<uint32_t>(args.first_column + column) / 8];
}

__device__ bool WasSifted(const RankArgs& args) { return args.has_earlier && args.sieve; }

// The same, but 0 if the GEMM has dropped those scores.
__device__ uint32_t AllowedByte(const RankArgs& args, int64_t row, int column) {
  const uint32_t byte = MaskByte(args, row, column);
  return WasSifted(args) && args.sieve.HasDropped(row, column) ? 0 : byte;
}

// The whole block calls it, once it has read the row's marks.
__device__ void SetSieve(const RankArgs& args, int64_t row, RankKey bound) {
  if (!args.sieve) return;
  if (threadIdx.x == 0) args.sieve.bounds[row] = ValueOfKey(bound);
  auto* marks = reinterpret_cast<uint4*>(args.sieve.MarkOf(row, 0));
  for (int i = threadIdx.x; i < args.sieve.pitch / 16; i += blockDim.x) marks[i] = {};
}

// Chunks have 2^chunk_shift scores.
__global__ void __launch_bounds__(32 * kLeadWarps) LeadKernel(RankArgs args, int chunk_shift) {
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const int chunks = CeilDiv(args.columns, 1 << chunk_shift);
  const int first =
      static_cast<int>(blockIdx.x * kLeadScores + threadIdx.x / 32 * kLeadLoads * kWarpScores +
                       threadIdx.x % 32 * kLaneScores);
  for (int64_t row = blockIdx.y; row < args.m; row += gridDim.y) {
    const float* from = args.scores + row * args.columns;
    LaneScores scores[kLeadLoads] = {};
    uint32_t bytes[kLeadLoads] = {};
#pragma unroll
    for (int load = 0; load < kLeadLoads; ++load) {
      const int column = first + load * kWarpScores;
      if (column < args.columns) bytes[load] = AllowedByte(args, row, column);
    }
    // Without a sieve, the scores do not wait for the mask.
    bool reads = true;
    if (WasSifted(args)) reads = __any_sync(~0U, (bytes[0] | bytes[1] | bytes[2] | bytes[3]) != 0);
    static_assert(kLeadLoads == 4);
#pragma unroll
    for (int load = 0; load < kLeadLoads; ++load) {
      const int column = first + load * kWarpScores;
      if (!reads || column >= args.columns) continue;
      if (args.columns % kLaneScores == 0) {
        scores[load] = *reinterpret_cast<const LaneScores*>(from + column);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        if (column + i < args.columns) scores[load].values[i] = from[column + i];
      }
    }
#pragma unroll
    for (int load = 0; load < kLeadLoads; ++load) {
      const int column = first + load * kWarpScores;
      const int inside = min(max(args.columns - column, 0), kLaneScores);
      const uint32_t allowed = bytes[load] & ((1U << inside) - 1);
      float best = -INFINITY;
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) {
        if ((allowed >> i) % 2 != 0) best = MaxOrNan(best, scores[load].values[i]);
      }
      Lead lead = allowed != 0 ? static_cast<Lead>(RankKeyOf(best, 0) >> 32) : 0;
      for (int lanes = 1; lanes * kLaneScores < 1 << chunk_shift; lanes *= 2) {
        lead = max(lead, __shfl_xor_sync(~0U, lead, lanes));
      }
      if ((column & ((1 << chunk_shift) - 1)) == 0 && inside > 0) {
        LeadsOf(args, row, chunks)[column >> chunk_shift] = lead;
      }
    }
  }
}

// Keeps the k best of the keys that a block offers, which are all different. All its threads make
// every call together.
class Selection {
 public:
  static constexpr int kCapacity = 4 * kMostRanked;

  struct Shared {
    RankKey keys[kCapacity];
    alignas(16) int bins[kDigits];
    int count;  // Of the keys, with those that found no room.
  };

  // Only keys from `bound` on count. It is above 0.
  __device__ Selection(Shared& shared, int k, RankKey bound)
      : shared_(shared), k_(k), bound_(bound) {
    if (thread_ == 0) shared_.count = 0;
    __syncthreads();
  }

  // No key that is kept lies below it.
  __device__ RankKey bound() const { return bound_; }

  // Offers key_of(i) for each i below `count`.
  template <typename KeyOf>
  __device__ void Offer(int count, const KeyOf& key_of) {
    for (int first = 0; first < count; first += kSelectLoads * threads_) {
      RankKey keys[kSelectLoads];
#pragma unroll
      for (int load = 0; load < kSelectLoads; ++load) {
        const int i = first + load * threads_ + thread_;
        keys[load] = i < count ? key_of(i) : 0;
      }
      while (__syncthreads_or(!Append(keys))) Prune();
    }
  }

  // Leaves the best keys at the front of the shared ones, in any order, and returns their number.
  __device__ int Prune() {
    const int count = min(shared_.count, kCapacity);
    __syncthreads();
    if (count <= k_) return count;
    bound_ = max(bound_, BoundOfBest(count));
    if (thread_ == 0) shared_.count = 0;
    // A round writes only where it, or an earlier one, has read.
    for (int first = 0; first < count; first += threads_) {
      RankKey key[] = {first + thread_ < count ? shared_.keys[first + thread_] : 0};
      __syncthreads();
      Append(key);
    }
    __syncthreads();
    return k_;
  }

  // Puts the first `count` keys in falling order, with a bitonic network.
  __device__ void Sort(int count) {
    RankKey* keys = shared_.keys;
    const int size = count <= 1 ? 1 : 1 << (32 - __clz(count - 1));
    for (int i = count + thread_; i < size; i += threads_) keys[i] = 0;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
      for (int distance = run / 2; distance > 0; distance /= 2) {
        for (int pair = thread_; pair < size / 2; pair += threads_) {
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
  }

 private:
  // Clears the keys that it keeps. False if one found no room.
  template <int kCount>
  __device__ bool Append(RankKey (&keys)[kCount]) {
    bool fits = true;
#pragma unroll
    for (RankKey& key : keys) {
      if (key < bound_) continue;
      const int place = atomicAdd(&shared_.count, 1);
      fits &= place < kCapacity;
      if (place >= kCapacity) continue;
      shared_.keys[place] = key;
      key = 0;
    }
    return fits;
  }

  // A number that exactly k of the first `count` keys reach, found a digit at a time.
  __device__ RankKey BoundOfBest(int count) {
    constexpr int kLaneDigits = kDigits / 32;
    const int lane = thread_ % 32;
    RankKey prefix = 0;
    int wanted = k_;  // Of the keys that begin with the prefix.
#pragma unroll 1
    for (int shift = 64 - kDigitBits; shift >= 0 && wanted > 0; shift -= kDigitBits) {
      if (thread_ < kDigits) shared_.bins[thread_] = 0;
      __syncthreads();
      for (int i = thread_; i < count; i += threads_) {
        const RankKey digit = (shared_.keys[i] ^ prefix) >> shift;
        if (digit < kDigits) atomicAdd(&shared_.bins[kDigits - 1 - digit], 1);
      }
      __syncthreads();
      // Every warp scans all bins, which are in falling order, so that none must tell the others.
      int bins[kLaneDigits];
      int own = 0;
#pragma unroll
      for (int i = 0; i < kLaneDigits; ++i) own += bins[i] = shared_.bins[lane * kLaneDigits + i];
      __syncthreads();
      int reached = own;
      for (int step = 1; step < 32; step *= 2) {
        const int before = __shfl_up_sync(~0U, reached, step);
        if (lane >= step) reached += before;
      }
      const int finder = __ffs(__ballot_sync(~0U, reached >= wanted)) - 1;
      int bin = 0;
      int left = 0;  // To take from that bin; 0 for all.
#pragma unroll
      for (int i = kLaneDigits - 1; i >= 0; reached -= bins[i--]) {
        if (reached < wanted) continue;
        bin = lane * kLaneDigits + i;
        left = reached == wanted ? 0 : wanted - (reached - bins[i]);
      }
      prefix |= static_cast<RankKey>(kDigits - 1 - __shfl_sync(~0U, bin, finder)) << shift;
      wanted = __shfl_sync(~0U, left, finder);
    }
    return prefix;
  }

  Shared& shared_;
  const int thread_ = static_cast<int>(threadIdx.x);
  const int threads_ = static_cast<int>(blockDim.x);
  const int k_;
  RankKey bound_;
};

__global__ void __launch_bounds__(kMostSelectThreads, 1)
    SelectKernel(RankArgs args, int chunk_shift) {
  __shared__ Selection::Shared shared;
  __shared__ int starts[kMostRanked];
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const int64_t row = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const int chunks = CeilDiv(args.columns, 1 << chunk_shift);
  const bool is_last = args.values != nullptr;
  RankKey* best = args.best + row * args.k;
  const RankKey earlier_bound = args.has_earlier ? Bounds(args)[row] : 1;

  Selection leaders(shared, args.k, earlier_bound);
  const Lead* leads = LeadsOf(args, row, chunks);
  leaders.Offer(chunks, [&](int chunk) {
    const RankKey lead = leads[chunk];
    const uint32_t index = args.first_column + (chunk << chunk_shift);
    return lead != 0 ? lead << 32 | ~index : 0;
  });
  const int found = leaders.Prune();
  if (found == 0 && args.has_earlier && !is_last) return SetSieve(args, row, earlier_bound);
  for (int i = thread; i < found; i += threads) {
    starts[i] = static_cast<int>(IndexOfKey(shared.keys[i])) - args.first_column;
  }

  // If k chunks reach a bound, k scores reach its value.
  Selection scores(shared, args.k, max(earlier_bound, leaders.bound() >> 32 << 32));
  scores.Offer(args.has_earlier ? args.k : 0, [&](int i) { return best[i]; });
  scores.Offer(found << chunk_shift, [&](int i) {
    const int wanted = starts[i >> chunk_shift] + (i & ((1 << chunk_shift) - 1));
    const int column = min(wanted, args.columns - 1);  // So that no load waits for a branch.
    const uint32_t byte = AllowedByte(args, row, column);
    const RankKey key =
        RankKeyOf(args.scores[row * args.columns + column], args.first_column + column);
    return column == wanted && (byte >> column % 8) % 2 != 0 ? key : 0;
  });
  const int kept = scores.Prune();
  is_last ? scores.Sort(kept) : SetSieve(args, row, scores.bound());
  if (thread == 0) Bounds(args)[row] = scores.bound();
  for (int i = thread; i < args.k; i += threads) {
    const RankKey key = best[i] = i < kept ? shared.keys[i] : 0;
    if (!is_last) continue;
    StoreFloat(args.dtype, args.values, row * args.k + i, key != 0 ? ValueOfKey(key) : -INFINITY);
    args.indices[row * args.k + i] = key != 0 ? int64_t{IndexOfKey(key)} : -1;
  }
}

int SievePitch(int64_t columns) {
  return static_cast<int>(RoundUp(CeilDiv(columns, Sieve::kRun), 16));
}

}  // namespace

int64_t RankScratchBytes(int64_t m, int64_t columns) {
  const int64_t lead_bytes = CeilDiv(columns, kLeastChunkScores) * int64_t{sizeof(Lead)};
  return columns > 0 ? m * (int64_t{sizeof(RankKey)} + lead_bytes) : 0;
}

int64_t SieveBytes(int64_t m, int64_t columns) {
  return columns > 0 ? m * SievePitch(columns) + PaddedTokens(m) * int64_t{sizeof(float)} : 0;
}

Sieve SieveIn(void* scratch, int64_t m, int64_t columns) {
  auto* bounds = static_cast<float*>(scratch);
  return {bounds, reinterpret_cast<uint8_t*>(bounds + PaddedTokens(m)), SievePitch(columns)};
}

cudaError_t Rank(const RankArgs& args, const Launcher& launcher) {
  int chunk = kWarpScores;
  while (chunk > kLeastChunkScores && int64_t{args.k} * chunk > 2 * args.columns / chunk) {
    chunk /= 2;
  }
  const int shift = std::countr_zero(static_cast<unsigned>(chunk));
  const dim3 grid(CeilDiv(args.columns, kLeadScores), std::min(args.m, kMostLeadRows));
  const cudaError_t error = launcher.Launch(LeadKernel, grid, 32 * kLeadWarps, args, shift);
  if (error != cudaSuccess) return error;
  const int threads = args.m > kMostRowsOfLargeBlocks ? kDigits : kMostSelectThreads;
  return launcher.Launch(SelectKernel, args.m, threads, args, shift);
}

cudaError_t LoadRankKernels() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, LeadKernel);
  cudaFuncGetAttributes(&attributes, SelectKernel);
  return cudaGetLastError();
}

}  // namespace quantd::cuda
