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

// This lane's part of a panel's sums for a group of tokens, from all workers of all `splits`
// blocks.
template <typename F, int kTokens>
__device__ Cell<typename F::Sum, 1> AddParts(const TileArgs& args, const WarpgroupRole& role,
                                             void* scratch, int group, int panel, int splits) {
  using Sums = Cell<typename F::Sum, 1>;
  constexpr int kMostSlabs = kMostWorkers<F, kTokens> / 2 * 2;
  const auto* own = LanePart<typename F::Sum>(role, scratch, group * args.workers + panel);
  Sums sum{};
  // This is all latency, so it reads two blocks at once.
#pragma unroll 1
  for (int first = 0; first < splits; first += 2) {
    Sums parts[2][kMostSlabs] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + i >= splits) break;
      const auto* from =
          splits > 1 ? cooperative_groups::cluster_group::map_shared_rank(own, first + i) : own;
#pragma unroll
      for (int k_slab = 0; k_slab < kMostSlabs; ++k_slab) {
        const int distance = (k_slab << args.panel_shift) * 32 * kMaxStrips;
        if (k_slab < args.step_slabs) parts[i][k_slab] = Sums::Load(from + distance);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kMostSlabs; ++i) sum += parts[i / kMostSlabs][i % kMostSlabs];
  }
  return sum;
}

// Writes the gate of a lane's two rows of `gates` and `ups`, for its two tokens from `token`.
template <typename Sum>
__device__ void WriteGated(const TileArgs& args, const Epilogue& out, int row, int token,
                           const Cell<Sum, 1>& gates, const Cell<Sum, 1>& ups) {
  const RowWriter<2> of_gates(out, row);
  const RowWriter<2> of_ups(out, out.n / 2 + row);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (token + i >= out.m) break;
    const auto narrowed = [&](const RowWriter<2>& writer, const Cell<Sum, 1>& cell) {
      float sums[2];
      cell.OfToken(args, i, sums);
      const auto y = writer.Finish(token + i, sums);
      return Narrow(out.dtype, y.value[0], y.value[1]);
    };
    const uint32_t gate = narrowed(of_gates, gates);
    const uint32_t up = narrowed(of_ups, ups);
    static_cast<uint32_t*>(out.y)[(int64_t{token + i} * (out.n / 2) + row) / 2] =
        out.dtype == DType::kFloat16 ? GatePair<DType::kFloat16>(out.gate, gate, up)
                                     : GatePair<DType::kBFloat16>(out.gate, gate, up);
  }
}

// Adds up the sums of the workers that split a tile's K, in one block or in all of a cluster. They
// call this together. `scratch` may lie over the rings if this is the block's last segment.
template <typename F, int kTokens>
__device__ void Exchange(const TileArgs& args, const WarpgroupRole& role,
                         const WgmmaSegment<F, kTokens>& segment, const WgmmaTile<F, kTokens>& tile,
                         const WgmmaSums<F, kTokens>& sums, void* scratch) {
  const int splits = F::kGrouped ? 1 : args.wgmma.splits.value();
  const Epilogue& out = tile.EpilogueOf(args);
  const int row = tile.Panel(args, role.panel) * F::Layout().rows() + LaneRows(role).first();
  const RowWriter<2> writer(out, row);
  SyncWorkers<kWarpgroupWarps>(args);
  StoreCells<F, kTokens>(args, role, sums, tile.tokens, scratch, 0);
  if (splits > 1) {
    ptx::ArriveWithCluster();
    ptx::WaitForCluster();
  } else {
    SyncWorkers<kWarpgroupWarps>(args);
  }

  const int rank = splits > 1 ? cute::block_rank_in_cluster() : 0;
#pragma unroll 1
  for (int group = role.k_slab * splits + rank; group * kMmaTokens < tile.tokens;
       group += splits * args.step_slabs) {
    const auto sum_of = [&](int panel) {
      return AddParts<F, kTokens>(args, role, scratch, group, panel, splits);
    };
    const int token = tile.first_token + LaneToken(group);
    if (F::kGrouped && out.gate) {
      if (role.panel % 2 == 0 && row < out.n) {
        WriteGated(args, out, row, token, sum_of(role.panel), sum_of(role.panel + 1));
      }
      continue;
    }
    const auto sum = sum_of(role.panel);
    if (!segment.IsShared(args)) {
      sum.Write(args, writer, token);
    } else if (LaneToken(group) < tile.tokens) {
      sum.Store(LanePart<typename F::Sum>(
          role, args.partial_sums, FirstCellInSlot(args, segment) + role.CellOf(args, group)));
    }
  }
}

}  // namespace quantd::cuda
