// From the sums in each warp's registers to Y, always in the same order. Warps that split a tile's
// K add through shared memory.

#pragma once

#include "kernels/cuda/gemm/shared_tiles.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
using WorkerSums = WarpSums<typename F::Sum, F::kStrips, kTokens>;

// All warps of the block call this together. `scratch` is a stage of the ring, with room for
// kExchangedCells cells of each. Clobbers `sums`.
template <typename F, int kTokens>
__device__ void FinishTile(const TileArgs& args, const Role<1>& role,
                           const Segment<F, kTokens>& segment, const Tile<F, kTokens>& tile,
                           WorkerSums<F, kTokens>& sums, void* scratch) {
  using Sums = Cell<typename F::Sum, F::kStrips>;
  constexpr int kGroups = kTokens / kMmaTokens;
  constexpr int kPassGroups = std::min(kGroups, kExchangedCells);
  const bool shared = segment.IsShared(args);
  const auto in_slot = [&](int group) {
    return Sums::At(args.partial_sums, FirstCellInSlot(args, segment) + role.CellOf(args, group));
  };
  if (shared && args.step_slabs == 1) {  // There is nothing to exchange.
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (LaneToken(group) < tile.tokens) sums.cells[group].Store(in_slot(group));
    }
    return;
  }

  const int groups = CeilDiv(tile.tokens, kMmaTokens);
#pragma unroll 1
  for (int first = 0; first < groups; first += kPassGroups) {
    __syncthreads();
#pragma unroll
    for (int group = 0; group < kPassGroups; ++group) {
      sums.cells[group].Store(Sums::At(scratch, role.worker * kPassGroups + group));
    }
    // Moving the rest down frees registers for the epilogue.
#pragma unroll
    for (int group = kPassGroups; group < kGroups; ++group) {
      sums.cells[group - kPassGroups] = sums.cells[group];
    }
    __syncthreads();
#pragma unroll 1
    for (int group = first + role.turn(); group < min(groups, first + kPassGroups);
         group += role.turns(args)) {
      const auto of = [&](int k_slab) {
        const int worker = (k_slab << args.panel_shift) + role.panel;
        return Sums::Load(Sums::At(scratch, worker * kPassGroups + group - first));
      };
      Sums sum = of(0);
#pragma unroll 1
      for (int k_slab = 1; k_slab < args.step_slabs; ++k_slab) sum += of(k_slab);
      if (shared) {
        if (LaneToken(group) < tile.tokens) sum.Store(in_slot(group));
      } else {
        sum.Write(args, tile.EpilogueOf(args), tile.first_panel + role.panel,
                  tile.first_token + LaneToken(group));
      }
    }
  }
}

}  // namespace quantd::cuda
