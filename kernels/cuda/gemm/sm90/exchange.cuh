// Sums that are not whole on their way to Y, always in the same order.

#pragma once

#include "kernels/cuda/gemm/shared_tiles.cuh"
#include "kernels/cuda/gemm/sm90/panel_writer.cuh"

namespace quantd::cuda {

// Stores a lane's part of `count` groups of a shared tile, from its `first` on, in the block's
// slot.
template <int kCount, typename F, int kTokens>
__device__ void StoreInSlot(const TileArgs& args, const WarpgroupRole& role,
                            const WgmmaSegment<F, kTokens>& segment, int tokens,
                            const Cell<typename F::Sum, 1>* sums, int first) {
  constexpr int kCellParts = 32 * kMaxStrips;
  const LaneRows rows(role);
  auto* own = static_cast<StripSums<typename F::Sum>*>(args.partial_sums) + 32 * rows.strip +
              rows.lane + kCellParts * (FirstCellInSlot(args, segment) + role.CellOf(args, first));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (LaneToken(first + i) < tokens) sums[i].Store(own + i * kCellParts * args.tile_panels);
  }
}

// Adds up the sums of the workers that split a tile's K, in one block or in all of a cluster.
//
// Each leaves its sums in its block's scratch, as [worker][group of tokens][thread]. The workers of
// a panel then take turns at finishing its groups.
template <typename F, int kTokens>
class Exchange {
 public:
  __device__ Exchange(const TileArgs& args, const WarpgroupRole& role, uint32_t shared)
      : args_(args),
        role_(role),
        splits_(F::kGrouped ? 1 : args.wgmma.splits.value()),
        worker_bytes_(args.tile_tokens / kMmaTokens * kGroupBytes),
        own_(shared + args.wgmma.scratch_offset + role.worker * worker_bytes_ +
             threadIdx.x % kWarpgroupThreads * sizeof(Sums)),
        first_(own_ - (role.worker - role.panel) * worker_bytes_),
        turn_(role.k_slab * splits_ + (splits_ > 1 ? cute::block_rank_in_cluster() : 0)) {}

  // As in PanelWriter.
  __device__ void Pin() { asm volatile("" : "+r"(own_), "+r"(first_)); }

  // All those workers call this together. The scratch may lie over the rings if this is the block's
  // last segment.
  __device__ void Finish(const WgmmaSegment<F, kTokens>& segment, const WgmmaTile<F, kTokens>& tile,
                         const PanelWriter<F, kTokens>& writer,
                         const WgmmaSums<F, kTokens>& sums) const {
    SyncWorkers<kWarpgroupWarps>(args_);
#pragma unroll
    for (int group = 0; group < kTokens / kMmaTokens; ++group) {
      const bool may_end = group > 0 && (F::kGrouped || group % 2 == 0);
      if (may_end && group * kMmaTokens >= tile.tokens) break;
      ptx::StoreShared(own_ + group * kGroupBytes, BitCast<ptx::Words<4>>(sums.cells[group]));
    }
    if (splits_ > 1) {
      ptx::ArriveWithCluster();
      ptx::WaitForCluster();
    } else {
      SyncWorkers<kWarpgroupWarps>(args_);
    }

#pragma unroll 1
    for (int group = turn_ * kGroups; group * kMmaTokens < tile.tokens;
         group += splits_ * args_.step_slabs * kGroups) {
      const Turn whole = AddParts(first_ + group * kGroupBytes);
      if (F::kGrouped && args_.epilogue.gate) {
        if (role_.panel % 2 != 0) break;
        const Turn ups = AddParts(first_ + worker_bytes_ + group * kGroupBytes);
        writer.template WriteGated<kGroups>(whole.cells, {args_, role_, tile, role_.panel + 1},
                                            ups.cells, group * kMmaTokens);
      } else if (segment.IsShared(args_)) [[unlikely]] {
        StoreInSlot<kGroups, F, kTokens>(args_, role_, segment, tile.tokens, whole.cells, group);
      } else {
        writer.template Write<kGroups>(whole.cells, group * kMmaTokens);
      }
    }
  }

 private:
  using Sums = Cell<typename F::Sum, 1>;
  static constexpr int kGroupBytes = kWarpgroupThreads * sizeof(Sums);
  // How many a worker takes in a turn.
  static constexpr int kGroups = kTokens <= kMostTokensFinishedInPlace ? 1 : 2;
  using Turn = WgmmaSums<F, kGroups * kMmaTokens>;
  static constexpr int kMostSlabs = kMostWorkers<F, kTokens> / 2 * 2;

  // From the part at `address` in the first block on.
  __device__ Turn AddParts(uint32_t address) const {
    Turn sum{};
    if (splits_ == 1) {
      AddBlocks<1>(1, sum, [&](int, int offset) { return ptx::LoadShared<4>(address + offset); });
      return sum;
    }
#pragma unroll 1
    for (int first = 0; first < splits_; first += 2) {
      AddBlocks<2>(splits_ - first, sum, [&](int block, int offset) {
        return ptx::LoadInCluster(ptx::InBlock(address, first + block) + offset);
      });
    }
    return sum;
  }

  // This is all latency, so it starts every load before it adds any.
  template <int kMostBlocks, typename Load>
  __device__ void AddBlocks(int blocks, Turn& sum, const Load& load) const {
    Turn parts[kMostBlocks * kMostSlabs] = {};
#pragma unroll
    for (int i = 0; i < kMostBlocks * kMostSlabs * kGroups; ++i) {
      const int part = i / kGroups;
      const int k_slab = part % kMostSlabs;
      if (part / kMostSlabs >= blocks || (k_slab > 0 && k_slab >= args_.step_slabs)) continue;
      parts[part].cells[i % kGroups] =
          BitCast<Sums>(load(part / kMostSlabs, (k_slab << args_.panel_shift) * worker_bytes_ +
                                                    i % kGroups * kGroupBytes));
    }
#pragma unroll
    for (int i = 0; i < kMostBlocks * kMostSlabs * kGroups; ++i) {
      sum.cells[i % kGroups] += parts[i / kGroups].cells[i % kGroups];
    }
  }

  const TileArgs& args_;
  const WarpgroupRole& role_;
  int splits_;
  int worker_bytes_;
  uint32_t own_;    // Where this thread leaves its first group.
  uint32_t first_;  // And where its twin in the panel's first worker does.
  int turn_;
};

}  // namespace quantd::cuda
