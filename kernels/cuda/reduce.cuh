// From the sums in each warp's registers to Y, always in the same order.
//
// Workers that split a tile's K add through shared memory. A tile that several blocks share goes on
// through global memory, where each leaves its part in a slot of its own. If the parts are small,
// blocks count themselves in and the last to arrive adds them up; otherwise finish.cu does. Nobody
// waits for anybody, so it does not matter how many blocks are resident, and there are no float
// atomics.

#pragma once

#include "kernels/cuda/sums.cuh"
#include "kernels/cuda/work.cuh"

namespace quantd::cuda {

// A warp's share of its worker's sums.
template <typename F, int kTokens, int kWorkerWarps>
struct WorkerSums {
  Cell<typename F::Sum, F::kStrips / kWorkerWarps> cells[kTokens / kMmaTokens];
};

// All workers of the block call its functions together. A warp finishes cells of its own panel, and
// takes turns at them with the other warps of that panel.
template <typename F, int kTokens, int kWorkerWarps>
class Reducer {
 public:
  __device__ Reducer(const TileArgs& args, const Role<kWorkerWarps>& role)
      : args_(args), role_(role) {}

  // `scratch` is shared memory for ExchangedGroups cells of each worker. Clobbers `sums`.
  __device__ void FinishTile(const Segment<F, kTokens>& segment, const Tile<F, kTokens>& tile,
                             WorkerSums<F, kTokens, kWorkerWarps>& sums, void* scratch) {
    const bool whole = segment.IsWholeTile(args_);
    const int slot = first_ ? 0 : 1;
    if (!whole && static_cast<int>(threadIdx.x) == slot) shared_tile_ = segment.tile;
    shares_ |= !whole;
    first_ = false;

    const auto in_slot = [&](int group) {
      return Sums::At(args_.partial_sums,
                      (2 * blockIdx.x + slot) * args_.tile_cells + CellOf(group));
    };
    if (!whole && args_.step_slabs == 1) {  // There is nothing to exchange.
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (LaneToken(group) < tile.tokens)
          sums.cells[group].Store(in_slot(group) + 32 * role_.strip);
      }
      return;
    }

    const int groups = CeilDiv(tile.tokens, kMmaTokens);
#pragma unroll 1
    for (int first = 0; first < groups; first += kPassGroups) {
      SyncPanel();
#pragma unroll
      for (int group = 0; group < kPassGroups; ++group) {
        sums.cells[group].Store(Sums::At(scratch, role_.worker * kPassGroups + group) +
                                32 * role_.strip);
      }
      // Moving the rest down frees registers for the epilogue.
#pragma unroll
      for (int group = kPassGroups; group < kGroups; ++group)
        sums.cells[group - kPassGroups] = sums.cells[group];
      SyncPanel();
#pragma unroll 1
      for (int group = first + turn(); group < min(groups, first + kPassGroups);
           group += args_.step_slabs * kWorkerWarps) {
        const Sums sum = AddWorkers(scratch, group - first);
        if (LaneToken(group) >= tile.tokens) continue;
        if (whole) {
          Write(tile, group, sum);
        } else {
          sum.Store(in_slot(group));
        }
      }
    }
  }

  // Arriving is left to the very end, so that the ring never stalls on a trip to L2.
  __device__ void FinishSharedTiles(void* scratch) const {
    static_assert(kWorkerWarps == 1);
    if (F::kBlockSparse || kTokens > kMostTokensFinishedInPlace || !shares_ ||
        args_.arrivals == nullptr) {
      return;
    }
    struct Duty {
      uint32_t tile;
      Sharers sharers;
    };
    auto* duties = static_cast<Duty*>(scratch);
    Duty duty{shared_tile_, args_.schedule.SharersOf(shared_tile_)};
    __syncthreads();
    if (threadIdx.x < 2) {
      const uint32_t last = duty.sharers.count - 1;
      if (duty.tile != kNoTile && ptx::Arrive(args_.arrivals + duty.sharers.first, last) != last) {
        duty.tile = kNoTile;
      }
      duties[threadIdx.x] = duty;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      duty = duties[i];
      if (duty.tile == kNoTile) continue;
      const Tile<F, kTokens> tile(args_, duty.tile);
#pragma unroll 1
      for (int group = turn(); LaneToken(group) < tile.tokens;
           group += args_.step_slabs * kWorkerWarps) {
        Write(tile, group, Sums::template AddSharers<5>(args_, duty.sharers, CellOf(group)));
      }
    }
  }

 private:
  using Sums = Cell<typename F::Sum, F::kStrips>;
  static constexpr uint32_t kNoTile = ~0U;
  static constexpr int kGroups = kTokens / kMmaTokens;
  static constexpr int kPassGroups = std::min(kGroups, ExchangedGroups(kWorkerWarps));

  // Single warps exchange in a stage of their ring, which all the others must have left.
  __device__ void SyncPanel() const {
    if constexpr (kWorkerWarps == 1) {
      __syncthreads();
    } else {
      ptx::SyncThreads(1 + role_.panel, args_.step_slabs * 32 * kWorkerWarps);
    }
  }

  __device__ int turn() const { return role_.k_slab * kWorkerWarps + role_.strip; }

  __device__ int CellOf(int group) const { return (group << args_.panel_shift) + role_.panel; }

  __device__ Sums AddWorkers(void* scratch, int group_of_pass) const {
    const auto of = [&](int k_slab) {
      const int worker = (k_slab << args_.panel_shift) + role_.panel;
      return Sums::Load(Sums::At(scratch, worker * kPassGroups + group_of_pass));
    };
    Sums sum = of(0);
#pragma unroll 1
    for (int k_slab = 1; k_slab < args_.step_slabs; ++k_slab) sum += of(k_slab);
    return sum;
  }

  __device__ void Write(const Tile<F, kTokens>& tile, int group, const Sums& sum) const {
    sum.Write(args_, tile.first_panel + role_.panel, tile.first_token + LaneToken(group));
  }

  const TileArgs& args_;
  const Role<kWorkerWarps>& role_;
  bool first_ = true;
  bool shares_ = false;
  uint32_t shared_tile_ = kNoTile;  // Thread 0 keeps the block's first, and thread 1 its last.
};

}  // namespace quantd::cuda
