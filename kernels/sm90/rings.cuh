// What producers and consumers of the warpgroup mainloop share: the rings, and the walk over K.

#pragma once

#include "kernels/cuda/work.cuh"
#include "kernels/sm90/hopper.cuh"

namespace quantd::cuda {

inline constexpr int kGroupThreads = 32 * kGroupWarps;
using GroupRole = Role<kGroupWarps>;

// Marks a format's variant with more workers than its tile usually has: three on the widest, or
// four that keep no totals on the next.
template <typename F>
struct Cramped : F {};
template <typename F, int kTokens>
inline constexpr int kMostWorkers = MostWorkers(kTokens, F::kFp8);
template <typename F, int kTokens>
inline constexpr int kMostWorkers<Cramped<F>, kTokens> = kTokens == kMostGroupTokens ? 3 : 4;
template <typename F, int kTokens>
inline constexpr bool kHasTotals = F::kFp8 && HasRoomForTotals(kTokens, kMostWorkers<F, kTokens>);

// Block-sparse panels are walked as dense ones, so that they can share their activations. A worker
// sits out the steps in which its block is zero.
template <typename F, int kTokens>
using GroupTile = Tile<Format<typename F::Decoder>, kTokens>;
template <typename F, int kTokens>
using GroupSegment = Segment<Format<typename F::Decoder>, kTokens>;

// The LiveSlabs of a place.
__device__ inline uint2 LiveAt(const TileArgs& args, uint32_t panel, uint32_t place) {
  const uint32_t words = CeilDiv(args.panel_slabs, 32);
  return __ldg(reinterpret_cast<const uint2*>(args.group.live) + uint64_t{panel} * words +
               place / 32);
}

// The index in the matrix of the slab at a place of a panel; negative if there is none.
template <typename F>
__device__ int64_t SlabAt(const TileArgs& args, int panel, int place) {
  if (panel >= args.panels || place >= args.panel_slabs) return -1;
  if constexpr (F::kBlockSparse) {
    const uint2 live = LiveAt(args, panel, place);
    const uint32_t up_to_place = live.x << (31 - place % 32);
    return up_to_place >> 31 == 0 ? -1 : int64_t{live.y + __popc(up_to_place) - 1};
  }
  return int64_t{panel} * args.panel_slabs + place;
}

// For block sparsity: which of the 32 steps of `segment` from `first` have a slab for any of
// `workers` workers from `worker` on, in the tile at `first_panel`. All lanes call this.
template <typename F, int kTokens>
__device__ uint32_t BusySteps(const TileArgs& args, const GroupSegment<F, kTokens>& segment,
                              int first, int first_panel, int worker, int workers) {
  const int step = first + threadIdx.x % 32;
  bool busy = false;
#pragma unroll
  for (int i = 0; i < kMostWorkers<F, kTokens>; ++i) {
    const int panel = first_panel + ((worker + i) & ((1 << args.panel_shift) - 1));
    const int place = step * args.step_slabs + ((worker + i) >> args.panel_shift);
    const bool inside = i < workers && panel < args.panels && place < args.panel_slabs;
    busy |= ((inside ? LiveAt(args, panel, place).x : 0) >> place % 32) % 2 != 0;
  }
  return __ballot_sync(~0U, busy && step < segment.first_step + segment.steps);
}

// The steps in which this block needs activations, and those in which the other of a pair does. A
// step in which neither does takes no stage.
struct NeededSteps {
  uint32_t own;
  uint32_t other;
};
template <typename F, int kTokens>
__device__ NeededSteps StepsWithTokens(const TileArgs& args,
                                       const GroupSegment<F, kTokens>& segment, int first,
                                       int first_panel) {
  const auto of = [&](int panel) {
    return BusySteps<F, kTokens>(args, segment, first, panel, 0, args.workers);
  };
  const int other_panel = first_panel + (blockIdx.x % 2 == 0 ? 1 : -1) * args.tile_panels;
  return {of(first_panel), args.group.pairing == Pairing::kSharesTokens ? of(other_panel) : 0};
}

// Until the barriers are set up, in the other block too if it will use them. Every warp calls this
// once, as late as it can: code that runs for the first time is slow, and all roles have some.
__device__ inline void WaitForBarriers(const TileArgs& args) {
  __syncwarp();
  if (args.group.pairing != Pairing::kSharesTokens) return ptx::SyncThreads(0, blockDim.x);
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// A place in a ring. Each stage has a "full" barrier, which counts the bytes of its copies, and an
// "empty" one, at which its readers arrive: each thread for a slab, and each warp for tokens, which
// only the tensor cores read.
class Ring {
 public:
  __device__ static Ring OfTokens(const TileArgs& args, uint32_t shared) {
    return {shared, shared + args.group.barriers_offset, args.group.token_stages,
            args.group.token_stage_bytes};
  }
  __device__ static Ring OfSlabs(const TileArgs& args, uint32_t shared, int worker) {
    const int first = worker * args.stages;
    return {shared + args.slabs_offset + first * args.slab_bytes,
            shared + args.group.barriers_offset + 16 * (args.group.token_stages + first),
            args.stages, args.slab_bytes};
  }

  // A warp sets up only one barrier at a time, and slowly, so all workers' warps take a share.
  __device__ static void InitBarriers(const TileArgs& args, const GroupRole& role,
                                      uint32_t shared) {
    const int blocks = args.group.pairing == Pairing::kSharesTokens ? 2 : 1;
    Ring ring = OfTokens(args, shared);
    if (!ptx::Elected()) return;
#pragma unroll 1
    for (ring.index_ = role.worker * kGroupWarps + role.warp;
         ring.index_ < ring.stages_ + args.workers * args.stages;
         ring.index_ += args.workers * kGroupWarps) {
      ring.full().Init(1);
      ring.empty().Init(ring.index_ < ring.stages_ ? kGroupWarps * blocks * args.workers
                                                   : kGroupThreads);
    }
    ptx::PublishBarriers();
  }

  __device__ uint32_t address() const { return first_ + index_ * stage_bytes_; }
  __device__ ptx::Barrier full() const { return {barriers_ + 16 * index_}; }
  __device__ ptx::Barrier empty() const { return {full().address + 8}; }
  __device__ void WaitUntilFull() const { full().Wait(parity_); }
  // Passes at once in the first lap.
  __device__ void WaitUntilEmpty() const { empty().Wait(parity_ ^ 1); }

  __device__ void Advance() {
    if (++index_ < stages_) return;
    index_ = 0;
    parity_ ^= 1;
  }

 private:
  __device__ Ring(uint32_t first, uint32_t barriers, int stages, int stage_bytes)
      : first_(first), barriers_(barriers), stages_(stages), stage_bytes_(stage_bytes) {}

  uint32_t first_;
  uint32_t barriers_;
  int stages_;
  int stage_bytes_;
  int index_ = 0;
  uint32_t parity_ = 0;  // Flips with each lap.
};

}  // namespace quantd::cuda
