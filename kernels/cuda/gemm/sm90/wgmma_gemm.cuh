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

#include "kernels/cuda/gemm/sm90/exchange.cuh"
#include "kernels/cuda/gemm/sm90/panel_writer.cuh"
#include "kernels/cuda/gemm/sm90/producers.cuh"

namespace quantd::cuda {

template <typename F, int kTokens>
__device__ void MultiplySlabs(const TileArgs& args, const WarpgroupRole& role,
                              const WgmmaSegment<F, kTokens>& segment,
                              const WgmmaTile<F, kTokens>& tile,
                              WgmmaMultiplier<F, kTokens>& multiplier,
                              WgmmaSums<F, kTokens>& sums) {
  // The last step of a tile may have no slab for this worker, and the last tile no panel.
  const int busy_steps = segment.StepsWithSlab(args, role, tile);
  multiplier.Begin(segment.FirstSlab(args, role), tile.first_token, sums);
  multiplier.Multiply(busy_steps, sums);
#pragma unroll 1
  for (int steps = segment.steps - busy_steps; steps > 0; --steps) multiplier.Pass();
  multiplier.End(sums);
}

template <typename F, int kTokens>
__device__ void MultiplyBlocks(const TileArgs& args, const WarpgroupRole& role,
                               const WgmmaSegment<F, kTokens>& segment,
                               const WgmmaTile<F, kTokens>& tile,
                               WgmmaMultiplier<F, kTokens>& multiplier,
                               WgmmaSums<F, kTokens>& sums) {
  multiplier.Begin(segment.FirstSlab(args, role), tile.first_token, sums);
#pragma unroll 1
  for (int step = segment.first_step, end = step + segment.steps; step < end;) {
    constexpr int kPanels = kMostWorkers<F, kTokens>;
    const LiveSteps live(args, step, end);
    const uint32_t busy = live.Of(tile.first_panel + role.panel, role.k_slab);
    // A step in which neither block of a pair needs activations takes no stage.
    uint32_t steps =
        live.OfTile<kPanels>(tile.first_panel) | live.OfOtherTile<kPanels>(tile.first_panel);
    step = live.end();
#pragma unroll 1
    for (; steps != 0; steps &= steps - 1) {
      if ((busy & steps & -steps) != 0) {
        multiplier.Multiply(sums);
      } else {
        multiplier.Pass();
      }
    }
  }
  multiplier.End(sums);
}

template <typename F, int kTokens>
__device__ void Consume(const TileArgs& args, const WarpgroupRole& role, const CUtensorMap& y,
                        uint4* memory) {
  const uint32_t shared = ptx::SharedAddress(memory);
  WgmmaSegment<F, kTokens> segment(args);
  WgmmaMultiplier<F, kTokens> multiplier(args, role, shared);
  ptx::WaitForPreviousKernel();
  do {
    const WgmmaTile<F, kTokens> tile(args, segment.tile);
    PanelWriter<F, kTokens>(args, role, tile).PrefetchFactors();
    WgmmaSums<F, kTokens> sums;
    if constexpr (F::kBlockSparse) {
      MultiplyBlocks<F, kTokens>(args, role, segment, tile, multiplier, sums);
    } else {
      MultiplySlabs<F, kTokens>(args, role, segment, tile, multiplier, sums);
    }
    if (args.step_slabs > 1 || args.wgmma.pairing == Pairing::kSplitsInputs) {
      Exchange<F, kTokens>(args, role, segment, tile, sums,
                           memory + args.wgmma.scratch_offset / sizeof(uint4));
    } else if (segment.IsShared(args)) {
      StoreCells<F, kTokens>(args, role, sums, tile.tokens, args.partial_sums,
                             FirstCellInSlot(args, segment));
    } else {
      PanelWriter<F, kTokens>(args, role, tile).Write(sums, y, shared);
    }
  } while (segment.Next(args));
  FinishSharedTiles<Format<typename F::Decoder>, kTokens>(args, role, memory);

  // Shared memory must outlast what TMA and the other block do with it.
  ptx::WaitForStores();
  if (args.wgmma.pairing != Pairing::kNone) {
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

// The producers are the last warpgroup. They need few registers, and hand the rest to the workers.
template <typename F, int kTokens>
__global__ void __launch_bounds__((kMostWorkers<F, kTokens> + 1) * kWarpgroupThreads, 1)
    WgmmaGemm(const __grid_constant__ TileArgs args, const __grid_constant__ CUtensorMap x,
              const __grid_constant__ CUtensorMap y) {
  constexpr int kWorkers = kMostWorkers<F, kTokens>;
  constexpr int kProducerRegisters = kMultipliesInHalves<F, kTokens> ? 24 : kWorkers == 2 ? 40 : 32;
  constexpr int kEntryRegisters = 65536 / kWarpgroupThreads / (kWorkers + 1) / 8 * 8;
  constexpr int kWorkerRegisters =
      (kEntryRegisters * (kWorkers + 1) - kProducerRegisters) / kWorkers / 8 * 8;
  constexpr bool kMovesRegisters = kTokens > 32;
  extern __shared__ __align__(1024) uint4 memory[];
  const uint32_t shared = ptx::SharedAddress(memory);
  const WarpgroupRole role(args);
  if (role.worker == args.workers) {
    if (kMovesRegisters) ptx::LowerRegisters<kProducerRegisters>();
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
void CompileWgmma(std::vector<TileKernel>& kernels) {
  using F = Format<D, kSparsity, kMaxStrips, /*kForWarpgroups=*/true>;
  const auto compile = [&]<int... kTokens>(std::integer_sequence<int, kTokens...>) {
    (kernels.push_back(F::Describe(Mainloop::kWarpgroup, kTokens, kMostWorkers<F, kTokens>,
                                   WgmmaGemm<F, kTokens>)),
     ...);
  };
  compile(std::integer_sequence<int, 16, 32, 64, 128>());
  if constexpr (MostWgmmaTokens(F::kScalesSums) == kMostWgmmaTokens) {
    compile(std::integer_sequence<int, kMostWgmmaTokens>());
  }
  if constexpr (HasLowRegistersVariant(F::Layout())) {
    kernels.push_back(F::Describe(Mainloop::kWarpgroup, kMostWgmmaTokens, 3,
                                  WgmmaGemm<LowRegisters<F>, kMostWgmmaTokens>));
  }
}

}  // namespace quantd::cuda
