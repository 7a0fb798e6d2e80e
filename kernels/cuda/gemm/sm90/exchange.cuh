// Sums that are not whole on their way to Y, always in the same order.

#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/gemm/shared_tiles.cuh"
#include "kernels/cuda/gemm/sm90/multiplier.cuh"

namespace quantd::cuda {

// This lane's part of the `index`-th cell in `memory`.
template <typename Sum>
__device__ StripSums<Sum>* LanePart(const WarpgroupRole& role, void* memory, int index) {
  const LaneRows rows(role);
  return static_cast<StripSums<Sum>*>(memory) + 32 * (index * kMaxStrips + rows.strip) + rows.lane;
}

// Stores a worker's sums as cells, among those of the block's other workers.
template <typename F, int kTokens>
__device__ void StoreCells(const TileArgs& args, const WarpgroupRole& role,
                           const WgmmaSums<F, kTokens>& sums, int tokens, void* memory, int first) {
#pragma unroll
  for (int group = 0; group < kTokens / kMmaTokens; ++group) {
    if (LaneToken(group) >= tokens) continue;
    sums.cells[group].Store(
        LanePart<typename F::Sum>(role, memory, first + group * args.workers + role.worker));
  }
}

// Adds up the sums of the workers that split a tile's K, in one block or in both of a pair. They
// call this together. `scratch` may lie over the rings if this is the block's last segment.
template <typename F, int kTokens>
__device__ void Exchange(const TileArgs& args, const WarpgroupRole& role,
                         const WgmmaSegment<F, kTokens>& segment, const WgmmaTile<F, kTokens>& tile,
                         const WgmmaSums<F, kTokens>& sums, void* scratch) {
  using Sum = typename F::Sum;
  using Sums = Cell<Sum, 1>;
  const bool pairs = args.wgmma.pairing == Pairing::kSplitsInputs;
  const RowWriter<Sums::kRows> writer(
      args.epilogue, (tile.first_panel + role.panel) * F::Layout().rows() + LaneRows(role).first());
  SyncWorkers<kWarpgroupWarps>(args);
  StoreCells<F, kTokens>(args, role, sums, tile.tokens, scratch, 0);
  if (pairs) {
    ptx::ArriveWithCluster();
    ptx::WaitForCluster();
  } else {
    SyncWorkers<kWarpgroupWarps>(args);
  }

#pragma unroll 1
  for (int group = pairs ? 2 * role.k_slab + blockIdx.x % 2 : role.k_slab;
       LaneToken(group) < tile.tokens; group += (pairs ? 2 : 1) * args.step_slabs) {
    const auto* own = LanePart<Sum>(role, scratch, group * args.workers + role.panel);
    const auto* other =
        pairs ? cooperative_groups::cluster_group::map_shared_rank(own, ~blockIdx.x % 2) : own;
    constexpr int kMostSlabs = kMostWorkers<F, kTokens> / 2 * 2;
    Sums parts[kMostSlabs][2] = {};
#pragma unroll
    for (int k_slab = 0; k_slab < kMostSlabs; ++k_slab) {
      const int distance = (k_slab << args.panel_shift) * 32 * kMaxStrips;
      if (k_slab < args.step_slabs) parts[k_slab][0] = Sums::Load(own + distance);
      if (k_slab < args.step_slabs && pairs) parts[k_slab][1] = Sums::Load(other + distance);
    }
    Sums sum{};
#pragma unroll
    for (auto& [first, second] : parts) {
      first += second;  // This commutes, so both blocks of a pair would get the same bits.
      sum += first;
    }
    if (segment.IsShared(args)) {
      sum.Store(LanePart<Sum>(role, args.partial_sums,
                              FirstCellInSlot(args, segment) + role.CellOf(args, group)));
    } else {
      sum.Write(args, writer, tile.first_token + LaneToken(group));
    }
  }
}

}  // namespace quantd::cuda
