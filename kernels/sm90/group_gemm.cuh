// Y = X * W^T on Hopper's wgmma, for the same slabs and decoders as the warp mainloop.
//
//   producers.cuh    HBM --bulk copies--> a ring of slabs for each worker, and a ring of tokens
//   multiplier.cuh   slab --Decoder--> A fragments --wgmma--> sums
//   panel_writer.cuh, exchange.cuh   sums --> Y
//
// A worker is a warpgroup, and takes one slab a step: its warps decode 16 rows each, and the tensor
// cores read X straight from the ring. Nothing in the loop waits for the whole block.
//
// Weights load before the previous kernel has ended, if the launch allows it. All else comes after.

#pragma once

#include <vector>

#include "kernels/sm90/exchange.cuh"
#include "kernels/sm90/folded_sums.cuh"
#include "kernels/sm90/panel_writer.cuh"
#include "kernels/sm90/producers.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
__device__ void MultiplySlabs(const TileArgs& args, const GroupRole& role,
                              const GroupSegment<F, kTokens>& segment,
                              const GroupTile<F, kTokens>& tile,
                              GroupMultiplier<F, kTokens>& multiplier, GroupSums<F, kTokens>& sums,
                              uint4* memory) {
  constexpr bool kCanFold = F::kFp8 && !kHasTotals<F, kTokens>;
  const FoldedSums<F, kTokens> folded(args, role, memory);
  const bool folds = kCanFold && args.group.folds_offset != 0;
  // The last step of a tile may have no slab for this worker, and the last tile no panel.
  const int busy_steps = segment.StepsWithSlab(args, role, tile);
  multiplier.Begin(segment.FirstSlab(args, role), tile.first_token, sums);
  if (folds) folded.Clear();
#pragma unroll 1
  for (int steps = busy_steps; steps > 0; --steps) {
    multiplier.Multiply(sums);
    if constexpr (kCanFold) {
      if (folds && steps % kFoldedSlabs == 1 && steps > 1) {
        multiplier.Drain(sums);
        folded.template Fold<false>(sums);
      }
    }
  }
#pragma unroll 1
  for (int steps = segment.steps - busy_steps; steps > 0; --steps) multiplier.Pass();
  multiplier.Drain(sums);
  if constexpr (kCanFold) {
    if (folds) folded.template Fold<true>(sums);
  }
}

template <typename F, int kTokens>
__device__ void MultiplyBlocks(const TileArgs& args, const GroupRole& role,
                               const GroupSegment<F, kTokens>& segment,
                               const GroupTile<F, kTokens>& tile,
                               GroupMultiplier<F, kTokens>& multiplier,
                               GroupSums<F, kTokens>& sums) {
  multiplier.Begin(segment.FirstSlab(args, role), tile.first_token, sums);
#pragma unroll 1
  for (int first = segment.first_step; first < segment.first_step + segment.steps; first += 32) {
    const uint32_t busy =
        BusySteps<F, kTokens>(args, segment, first, tile.first_panel, role.worker, 1);
    const NeededSteps needed = StepsWithTokens<F, kTokens>(args, segment, first, tile.first_panel);
#pragma unroll 1
    for (uint32_t steps = needed.own | needed.other; steps != 0; steps &= steps - 1) {
      if ((busy & steps & -steps) != 0) {
        multiplier.Multiply(sums);
      } else {
        multiplier.Pass();
      }
    }
  }
  multiplier.Drain(sums);
}

template <typename F, int kTokens>
__device__ void Consume(const TileArgs& args, const GroupRole& role, const CUtensorMap& y,
                        uint4* memory) {
  const uint32_t shared = ptx::SharedAddress(memory);
  GroupSegment<F, kTokens> segment(args);
  GroupMultiplier<F, kTokens> multiplier(args, role, shared);
  ptx::WaitForPreviousKernel();
  do {
    const GroupTile<F, kTokens> tile(args, segment.tile);
    PanelWriter<F, kTokens>(args, role, tile).PrefetchFactors();
    GroupSums<F, kTokens> sums;
    if constexpr (F::kBlockSparse) {
      MultiplyBlocks<F, kTokens>(args, role, segment, tile, multiplier, sums);
    } else {
      MultiplySlabs<F, kTokens>(args, role, segment, tile, multiplier, sums, memory);
    }
    if (args.step_slabs > 1 || args.group.pairing == Pairing::kSplitsInputs) {
      Exchange<F, kTokens>(args, role, segment, tile, sums,
                           memory + args.group.scratch_offset / sizeof(uint4));
    } else if (segment.IsShared(args)) {
      StoreCells<F, kTokens>(args, role, sums, tile.tokens, args.partial_sums,
                             FirstCellInSlot(args, segment));
    } else {
      PanelWriter<F, kTokens>(args, role, tile).Write(sums, y, shared);
    }
  } while (segment.Next(args));
  FinishSharedTiles<Format<typename F::Decoder>, kTokens>(args, role, memory);

  // Shared memory must outlast what the copy engine and the other block do with it.
  ptx::WaitForStores();
  if (args.group.pairing != Pairing::kNone) {
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

// The producers are the last warpgroup. They need few registers, and hand the rest to the workers.
template <typename F, int kTokens>
__global__ void __launch_bounds__((kMostWorkers<F, kTokens> + 1) * kGroupThreads, 1)
    GroupGemm(const __grid_constant__ TileArgs args, const __grid_constant__ CUtensorMap x,
              const __grid_constant__ CUtensorMap y) {
  constexpr int kWorkers = kMostWorkers<F, kTokens>;
  constexpr int kWorkerRegisters = kWorkers == 2 ? 232 : kWorkers == 3 ? 160 : 112;
  constexpr bool kMovesRegisters = kTokens > 32;
  extern __shared__ __align__(1024) uint4 memory[];
  const uint32_t shared = ptx::SharedAddress(memory);
  const GroupRole role(args);
  if (role.worker == args.workers) {
    if (kMovesRegisters) ptx::LowerRegisters<kWorkers == 2 ? 40 : 32>();
    if (role.warp < 2) {
      ProduceSlabs<F, kTokens>(args, shared, role.warp);
    } else if (role.warp == 2) {
      ProduceTokens<F, kTokens>(args, x, shared);
    } else {
      WaitForBarriers(args);
    }
  } else {
    Ring::InitBarriers(args, role, shared);
    WaitForBarriers(args);
    ptx::LetNextKernelStart();
    if (kMovesRegisters) ptx::RaiseRegisters<kWorkerRegisters>();
    Consume<F, kTokens>(args, role, y, memory);
  }
}

// Compiles a format for the sizes of tile that plan.cc may choose.
template <Decoder D, Sparsity kSparsity = Sparsity::kDense>
void CompileGroups(std::vector<TileKernel>& kernels) {
  using F = Format<D, kSparsity, kMaxStrips, /*kForWarpgroups=*/true>;
  const auto compile = [&]<int... kTokens>(std::integer_sequence<int, kTokens...>) {
    (kernels.push_back(F::Describe(Mainloop::kWarpgroup, kTokens, kMostWorkers<F, kTokens>,
                                   GroupGemm<F, kTokens>)),
     ...);
  };
  compile(std::integer_sequence<int, 16, 32, 64, 128>());
  if constexpr (MostGroupTokens(F::kScalesSums) == kMostGroupTokens) {
    compile(std::integer_sequence<int, kMostGroupTokens>());
  }
  if constexpr (HasCrampedVariant(F::Layout())) {
    kernels.push_back(F::Describe(Mainloop::kWarpgroup, kMostGroupTokens, 3,
                                  GroupGemm<Cramped<F>, kMostGroupTokens>));
  }
  if constexpr (F::kFp8 && !F::kScalesSums) {
    kernels.push_back(F::Describe(Mainloop::kWarpgroup, 128, 4, GroupGemm<Cramped<F>, 128>));
  }
}

}  // namespace quantd::cuda
