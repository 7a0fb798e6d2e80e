// Y = X * W^T on Hopper's wgmma, for the same slabs and decoders as the warp mainloop.
//
//   producers.cuh    HBM --bulk copies--> a ring of slabs for each worker, and a ring of tokens
//   multiplier.cuh   slab --Decoder--> A fragments --wgmma--> sums
//   panel_writer.cuh, exchange.cuh   sums --> Y
//   shared_weights.cuh               the last two steps for fp8 with many tokens
//   lone_token.cuh                   takes the place of the ring of tokens if there is only one
//
// A worker is a warpgroup, and takes one slab a step: its warps decode 16 rows each, and the tensor
// cores read X straight from the ring. Nothing in the loop waits for the whole block.
//
// Weights and their biases load before the previous kernel has ended, if the launch allows it. All
// else comes after.

#pragma once

#include <vector>

#include "kernels/cuda/gemm/sm90/exchange.cuh"
#include "kernels/cuda/gemm/sm90/producers.cuh"
#include "kernels/cuda/gemm/sm90/shared_weights.cuh"

namespace quantd::cuda {

template <typename F, int kTokens, int kWidth>
__device__ __forceinline__ void MultiplySlabs(const TileArgs& args, const WarpgroupRole& role,
                                              const WgmmaSegment<F, kTokens>& segment,
                                              const WgmmaTile<F, kTokens>& tile,
                                              WgmmaMultiplier<F, kTokens, kWidth>& multiplier,
                                              WgmmaSums<F, kTokens>& sums) {
  // The last step of a tile may have no slab for this worker, and the last tile no panel.
  const int busy_steps = segment.StepsWithSlab(args, role, tile);
  multiplier.Multiply(busy_steps, sums);
#pragma unroll 1
  for (int steps = segment.steps - busy_steps; steps > 0; --steps) multiplier.Pass();
  multiplier.End(sums);
}

template <typename F, int kTokens, int kWidth>
__device__ __forceinline__ void MultiplyBlocks(const TileArgs& args, const WarpgroupRole& role,
                                               const WgmmaSegment<F, kTokens>& segment,
                                               const WgmmaTile<F, kTokens>& tile,
                                               WgmmaMultiplier<F, kTokens, kWidth>& multiplier,
                                               WgmmaSums<F, kTokens>& sums) {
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

// With the narrowest loop from kWidth on that holds the tile's tokens.
template <typename F, int kTokens, int kWidth = std::min(kTokens, kWidthStep)>
__device__ __forceinline__ void MultiplySegment(const TileArgs& args, const WarpgroupRole& role,
                                                const WgmmaSegment<F, kTokens>& segment,
                                                const WgmmaTile<F, kTokens>& tile,
                                                WgmmaFeed<F, kTokens>& feed,
                                                WgmmaSums<F, kTokens>& sums) {
  if constexpr (kMostWorkers<F, kTokens> == 3
                    ? kWidth == kTokens
                    : HasWidth(kTokens, kWidth, F::kSparsity != Sparsity::kDense, F::kGrouped)) {
    if (kWidth == kTokens || tile.tokens <= kWidth) {
      WgmmaMultiplier<F, kTokens, kWidth> multiplier(args, feed, segment.FirstSlab(args, role),
                                                     tile.first_token);
      sums = {};
      if constexpr (F::kBlockSparse) {
        // Or the compiler may put the zeros off until the first product is under way.
        multiplier.Settle(sums);
        return MultiplyBlocks(args, role, segment, tile, multiplier, sums);
      } else {
        return MultiplySlabs(args, role, segment, tile, multiplier, sums);
      }
    }
  }
  if constexpr (kWidth < kTokens) {
    MultiplySegment<F, kTokens, kWidth + kWidthStep>(args, role, segment, tile, feed, sums);
  }
}

// The shuffles tell the compiler that all lanes agree on numbers that came from memory.
template <typename F, int kTokens>
__device__ WgmmaTile<F, kTokens> WorkersTile(const TileArgs& args,
                                             const WgmmaSegment<F, kTokens>& segment) {
  WgmmaTile<F, kTokens> tile = segment.TileOf(args);
  if constexpr (F::kGrouped) {
    tile.tokens = __shfl_sync(~0U, tile.tokens, 0);
    tile.first_token = __shfl_sync(~0U, tile.first_token, 0);
    tile.expert = __shfl_sync(~0U, tile.expert, 0);
    tile.first_panel = __shfl_sync(~0U, tile.first_panel, 0);
  }
  return tile;
}

template <typename F, int kTokens>
__device__ __forceinline__ void ConsumeOwnSlabs(const TileArgs& args, const WarpgroupRole& role,
                                                const CUtensorMap& y, uint4* memory) {
  const uint32_t shared = ptx::SharedAddress(memory);
  WgmmaSegment<F, kTokens> segment(args);
  const LoneTokenLoader<F> token(args, memory);
  if constexpr (kTokens == kLoneTokenWidth) token.Start(segment);
  WgmmaFeed<F, kTokens> feed(args, role, shared);
  WaitForBarriers(args, /*is_worker=*/true);
  constexpr bool kMayExchange = !F::kGrouped || kTokens == kLeastGroupedTokens;
  // Small tiles have the registers to get ready for their end while the first slabs are under way.
  constexpr bool kPreparesEarly =
      !F::kGrouped &&
      kTokens <= (F::kHasFloat32Scales ? kLoneTokenWidth : kMostTokensFinishedInPlace);
  if (!kPreparesEarly) TakeTurn();
  if (!segment.Exists(args)) return;
  bool is_first = true;
  do {
    const WgmmaTile<F, kTokens> tile = WorkersTile<F, kTokens>(args, segment);
    WgmmaSums<F, kTokens> sums;
    if (!kPreparesEarly) MultiplySegment<F, kTokens>(args, role, segment, tile, feed, sums);
    PanelWriter<F, kTokens> writer(args, role, tile, role.panel);
    Exchange<F, kTokens> exchange(args, role, shared);
    if constexpr (kPreparesEarly) {
      writer.Pin();
      exchange.Pin();
      if constexpr (kTokens == kLoneTokenWidth) {
        if (is_first) token.End();
      } else {
        TakeTurn();
      }
      is_first = false;
      MultiplySegment<F, kTokens>(args, role, segment, tile, feed, sums);
    }
    if (kMayExchange && (args.step_slabs > 1 || args.wgmma.pairing == Pairing::kSplitsInputs)) {
      exchange.Finish(segment, tile, writer, sums);
    } else if (segment.IsShared(args)) {
      StoreInSlot<kTokens / kMmaTokens, F, kTokens>(args, role, segment, tile.tokens, sums.cells,
                                                    0);
    } else {
      writer.Write(sums, y, shared);
    }
  } while (segment.Next(args));
  FinishSharedTiles<Walked<F>, kTokens>(args, role, memory);
}

template <typename F, int kTokens>
__device__ __forceinline__ void ConsumeSharedWeights(const TileArgs& args,
                                                     const WarpgroupRole& role,
                                                     const CUtensorMap& y, uint4* memory) {
  const uint32_t shared = ptx::SharedAddress(memory);
  WgmmaSegment<F, kTokens> segment(args);
  TokenReader reader(args, role, shared, 0);
  WaitForBarriers(args, /*is_worker=*/true);
  TakeTurn();
  if (!segment.Exists(args)) return;
  do {
    const WgmmaTile<F, kTokens> tile = WorkersTile<F, kTokens>(args, segment);
    SharedWeightsWorker<F, kTokens> worker(args, role, tile);
    worker.Multiply(segment.steps, reader);
    const bool splits = !F::kGrouped && args.wgmma.pairing == Pairing::kSplitsInputs;
    if (!splits || worker.JoinSplits(shared)) worker.Write(y, shared);
  } while (segment.Next(args));
}

template <typename F, int kTokens>
__device__ __forceinline__ void Consume(const TileArgs& args, const WarpgroupRole& role,
                                        const CUtensorMap& y, uint4* memory) {
  if constexpr (F::kSharesWeights) {
    ConsumeSharedWeights<F, kTokens>(args, role, y, memory);
  } else {
    ConsumeOwnSlabs<F, kTokens>(args, role, y, memory);
  }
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
    WgmmaGemm(const __grid_constant__ TileArgs args, const __grid_constant__ TileMaps maps) {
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
    if (!F::kGrouped && role.warp == 3) PrefetchFirstSlabs(args);
    AnnounceBarriers(args, /*is_worker=*/false);
    if (role.warp == 2 && kTokens != kLoneTokenWidth) {
      ProduceTokens<F, kTokens>(args, maps, shared);
    } else if (role.warp >= 2) {
      WaitForBarriers(args);
      if (args.wgmma.stages_y) ptx::PrefetchMap(maps.y);
      if (F::kGrouped) PrefetchExpertTiles(args, role.lane);
    } else if constexpr (F::kSharesWeights) {
      ProduceSharedPanel<F, kTokens>(args, shared, role.warp);
    } else {
      ProduceSlabs<F, kTokens>(args, shared, role.warp);
    }
  } else {
    Ring::InitBarriers(args, role, shared, F::kSharesWeights ? 1 + kSharedPanels : 1);
    AnnounceBarriers(args, /*is_worker=*/true);
    if (kMovesRegisters) ptx::RaiseRegisters<kWorkerRegisters>();
    Consume<F, kTokens>(args, role, maps.y, memory);
  }
}

template <typename F, int... kTokens>
void CompileVariants(std::vector<TileKernel>& kernels) {
  (kernels.push_back(DescribeVariant<F>(Mainloop::kWarpgroup, kTokens, kMostWorkers<F, kTokens>,
                                        WgmmaGemm<F, kTokens>)),
   ...);
}

// Compiles a format for the sizes of tile that plan.cc may choose.
template <Decoder D, Sparsity kSparsity = Sparsity::kDense>
void CompileWgmma(std::vector<TileKernel>& kernels) {
  using F = Format<D, kSparsity, kMaxStrips, /*kForWarpgroups=*/true>;
  const auto from_32 = [&]<typename Variant>() {
    CompileVariants<Variant, 32, 64, 128>(kernels);
    if constexpr (MostWgmmaTokens(F::kScalesSums || F::kHasFloat32Scales) == kMostWgmmaTokens) {
      CompileVariants<Variant, kMostWgmmaTokens>(kernels);
    }
    if constexpr (F::Layout().swizzles_rows) {
      CompileVariants<SharedWeights<Variant>, 2 * kWorkerTokens, 3 * kWorkerTokens>(kernels);
    }
  };
  CompileVariants<F, 16>(kernels);
  from_32.template operator()<F>();
  if constexpr (kSparsity == Sparsity::kDense) {
    CompileVariants<F, kLoneTokenWidth>(kernels);
    from_32.template operator()<Grouped<F>>();
  }
  if constexpr (HasLowRegistersVariant(F::Layout())) {
    CompileVariants<LowRegisters<F>, kMostWgmmaTokens>(kernels);
  }
}

}  // namespace quantd::cuda
