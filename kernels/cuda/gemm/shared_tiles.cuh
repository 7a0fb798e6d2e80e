// The tiles that a block shares with others.
//
// Each block leaves its part in a slot of its own in global memory. If the parts are small, blocks
// count themselves in and the last to arrive adds them up; otherwise finish.cu does. Nobody waits
// for anybody, so it does not matter how many blocks are resident, and there are no float atomics.

#pragma once

#include "kernels/cuda/gemm/sums.cuh"
#include "kernels/cuda/gemm/work.cuh"

namespace quantd::cuda {

// A barrier for all workers of the block, which are its first threads.
template <int kWorkerWarps>
__device__ void SyncWorkers(const TileArgs& args) {
  if constexpr (kWorkerWarps == 1) {
    __syncthreads();
  } else {
    ptx::SyncThreads(1, args.workers * 32 * kWorkerWarps);
  }
}

// The index of a tile's first cell in TileArgs::partial_sums.
template <typename F, int kTokens>
__device__ int FirstCellInSlot(const TileArgs& args, const Segment<F, kTokens>& segment) {
  const Schedule& schedule = args.schedule;
  const bool is_first =
      segment.tile * schedule.tile_steps.value() <= schedule.FirstStep(blockIdx.x);
  return (2 * blockIdx.x + (is_first ? 0 : 1)) * args.tile_cells;
}

// All workers call this together, after their last tile: any sooner, the ring would stall on a trip
// to L2. `scratch` is a few bytes of shared memory.
template <typename F, int kTokens, int kWorkerWarps>
__device__ void FinishSharedTiles(const TileArgs& args, const Role<kWorkerWarps>& role,
                                  void* scratch) {
  const Schedule& schedule = args.schedule;
  if (F::kBlockSparse || F::kGrouped || kTokens > kMostTokensFinishedInPlace ||
      args.arrivals == nullptr)
    return;
  struct Duty {
    uint32_t tile;
    Sharers sharers;  // None if there is nothing to do.
  };
  auto* duties = static_cast<Duty*>(scratch);
  // Thread 0 speaks for the block's first tile, and thread 1 for its last.
  const uint32_t first = schedule.tile_steps.Quotient(schedule.FirstStep(blockIdx.x));
  const uint32_t last = schedule.tile_steps.Quotient(schedule.FirstStep(blockIdx.x + 1) - 1);
  const uint32_t own = threadIdx.x == 0 ? first : last;
  Duty duty{own, schedule.SharersOf(own)};
  SyncWorkers<kWorkerWarps>(args);
  if (threadIdx.x < 2) {
    const uint32_t others = threadIdx.x == 1 && last == first ? 0 : duty.sharers.count - 1;
    if (others == 0 || ptx::Arrive(args.arrivals + duty.sharers.first, others) != others) {
      duty.sharers.count = 0;
    }
    duties[threadIdx.x] = duty;
  }
  SyncWorkers<kWorkerWarps>(args);
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    duty = duties[i];
    if (duty.sharers.count == 0) continue;
    const Tile<F, kTokens> tile(args, duty.tile);
#pragma unroll 1
    for (int group = role.turn(); group * kMmaTokens < tile.tokens; group += role.turns(args)) {
      Cell<typename F::Sum, F::kStrips>::template AddSharers<4>(
          args, duty.sharers, role.CellOf(args, group), LaneToken(group) < tile.tokens)
          .Write(args, args.epilogue, tile.first_panel + role.panel,
                 tile.first_token + LaneToken(group));
    }
  }
}

}  // namespace quantd::cuda
