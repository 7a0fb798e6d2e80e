// The warps that fill the rings. All lanes of one walk the block's steps, and one starts the
// copies.

#pragma once

#include "kernels/cuda/gemm/sm90/live_steps.cuh"
#include "kernels/cuda/gemm/sm90/rings.cuh"
#include "kernels/cuda/gemm/sm90/tile_maps.h"

namespace quantd::cuda {

// Feeds workers `first` and, if there is one, `first` + 2. It never waits for the previous kernel.
template <typename F, int kTokens>
__device__ void ProduceSlabs(const TileArgs& args, uint32_t shared, int first) {
  constexpr int kOwnWorkers = CeilDiv(kMostWorkers<F, kTokens>, 2);
  Ring rings[] = {Ring::OfSlabs(args, shared, first), Ring::OfSlabs(args, shared, first + 2)};
  WgmmaSegment<F, kTokens> segment(args);
  // The producers share their schedulers with workers, so a step must cost them little.
  struct Walk {
    int panel;
    int first_k_slab;
    int k_slabs;  // From there to the end of the panel; 0 if there is no such panel or worker.
    const std::byte* next;
  } walks[kOwnWorkers];
  const auto begin_segment = [&] {
    const WgmmaTile<F, kTokens> tile = segment.TileOf(args);
#pragma unroll
    for (int i = 0; i < kOwnWorkers; ++i) {
      const int worker = first + 2 * i;
      const int panel = tile.Panel(args, worker & ((1 << args.panel_shift) - 1));
      const int k_slab = segment.first_step * args.step_slabs + (worker >> args.panel_shift);
      walks[i] = {panel, k_slab,
                  worker < args.workers && panel < args.panels ? args.panel_slabs - k_slab : 0,
                  tile.SlabAt(args, panel, k_slab)};
    }
  };
  if (!segment.Exists(args)) return WaitForBarriers(args);
  begin_segment();
  WaitForBarriers(args);
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (int k_slab = 0; k_slab < segment.steps * args.step_slabs; k_slab += args.step_slabs) {
#pragma unroll
      for (int i = 0; i < kOwnWorkers; ++i) {
        Walk& walk = walks[i];
        if (k_slab >= walk.k_slabs) continue;
        const std::byte* slab = walk.next;
        walk.next += args.step_slabs * args.slab_bytes;
        if constexpr (F::kBlockSparse) {
          const int64_t index = LiveSlabAt(args, walk.panel, walk.first_k_slab + k_slab);
          if (index < 0) continue;
          slab = args.slabs + index * args.slab_bytes;
        }
        Ring& ring = rings[i];
        ring.WaitUntilEmpty();
        if (ptx::Elected()) {
          ring.full().ArriveExpecting(args.slab_bytes);
          ptx::CopyBulk(ring.address(), slab, args.slab_bytes, ring.full(), args.wgmma.slab_policy);
        }
        ring.Advance();
      }
    }
    if (!segment.Next(args)) return;
    begin_segment();
  }
}

// The producers take half a microsecond to work out their first copies. Memory can start sooner.
__device__ inline void PrefetchFirstSlabs(const TileArgs& args) {
  const FirstSlabs& first = args.first_slabs;
#pragma unroll 1
  for (uint32_t run = blockIdx.x; run < first.runs; run += gridDim.x) {
    if (ptx::Elected()) ptx::PrefetchBulk(args.slabs + (run * first.pitch & -16), first.bytes);
  }
}

// Otherwise each tile would start with a trip to L2, which is slow while weights stream.
__device__ inline void PrefetchExpertTiles(const TileArgs& args, int lane) {
  constexpr int kSectorTiles = 32 / sizeof(ExpertTile);
  constexpr int kMostTiles = 512;
  if (args.expert_tiles == nullptr) return;
  ptx::WaitForPreviousKernel();
  const int count = min(*args.expert_tile_count, kMostTiles);
#pragma unroll 1
  for (int tile = lane * kSectorTiles; tile < count; tile += 32 * kSectorTiles) {
    ptx::PrefetchToL1(args.expert_tiles + tile);
  }
}

// Where the parts of a stage lie if workers share their weights.
template <typename F>
struct SharedStage {
  static constexpr int kCodeBytes = F::Layout().params_offset();
  static constexpr int kWeightScaleBytes = 16;  // The least that a bulk copy moves.

  __device__ SharedStage(const TileArgs& args, uint32_t stage)
      : codes(stage + args.wgmma.stage_tokens * TokenBytes(F::Layout())) {}

  __device__ uint32_t weight_scales() const { return codes + kSharedPanels * kCodeBytes; }
  // They start at a token whose number is a multiple of 4.
  __device__ uint32_t token_scales() const {
    return weight_scales() + kSharedPanels * kWeightScaleBytes;
  }

  uint32_t codes;
};

// Feeds such stages with the `index`-th panel of each tile. It never waits for the previous kernel.
template <typename F, int kTokens>
__device__ void ProduceSharedPanel(const TileArgs& args, uint32_t shared, int index) {
  using Stage = SharedStage<F>;
  constexpr int kBytes = Stage::kCodeBytes + (F::kScalesSums ? Stage::kWeightScaleBytes : 0);
  Ring ring = Ring::OfTokens(args, shared);
  WgmmaSegment<F, kTokens> segment(args);
  WaitForBarriers(args);
  if (!segment.Exists(args)) return;
  do {
    const WgmmaTile<F, kTokens> tile = segment.TileOf(args);
    const int panel = tile.Panel(args, index);
    const std::byte* slab = tile.SlabAt(args, panel, segment.first_step);
#pragma unroll 1
    for (int steps = segment.steps; steps > 0; --steps, slab += args.slab_bytes) {
      const Stage stage(args, ring.address());
      const auto copy = [&](uint32_t to, int offset, int bytes) {
        ptx::CopyBulk(to + index * bytes, slab + offset, bytes, ring.full(),
                      args.wgmma.slab_policy);
      };
      ring.WaitUntilEmpty();
      if (ptx::Elected()) {
        ring.full().ArriveExpecting(panel < args.panels ? kBytes : 0);
        if (panel < args.panels) {
          copy(stage.codes, 0, Stage::kCodeBytes);
          if (F::kScalesSums)
            copy(stage.weight_scales(), Stage::kCodeBytes, Stage::kWeightScaleBytes);
        }
      }
      ring.Advance();
    }
  } while (segment.Next(args));
}

// Starts the copy of the tokens' scales into such a stage, and returns its bytes.
template <typename F, int kTokens>
__device__ int CopySpanScales(const TileArgs& args, const WgmmaTile<F, kTokens>& tile, int k_slab,
                              const Ring& ring) {
  if (args.span_scales == nullptr) return 0;
  const int bytes = 4 * RoundUp(tile.first_token % 4 + tile.tokens, 4);
  ptx::CopyBulk(SharedStage<F>(args, ring.address()).token_scales(),
                args.span_scales + SpanScaleIndex(tile.first_token & ~3, k_slab, args.epilogue.m),
                bytes, ring.full(), kEvictNormal);
  return bytes;
}

// A stage holds boxes as [k_slab][box]. Tokens beyond the last copy are left as they are, since
// each column of the product depends on its own token only.
template <typename F, int kTokens>
__device__ void ProduceTokens(const TileArgs& args, const TileMaps& maps, uint32_t shared) {
  if (F::kGrouped || args.wgmma.copies[0].tokens > 0) ptx::PrefetchMap(maps.x[0]);
  if (!F::kGrouped && args.wgmma.copies[1].tokens > 0) ptx::PrefetchMap(maps.x[1]);
  constexpr int kBox = BoxBytes(F::Layout());
  constexpr int kParts = StepParts(F::Layout(), kTokens);
  constexpr int kPartBytes = TokenBytes(F::Layout()) / kParts;
  const bool pairs = args.wgmma.pairing == Pairing::kSharesTokens;
  Ring ring = Ring::OfTokens(args, shared);
  WgmmaSegment<F, kTokens> segment(args);
  if (!segment.Exists(args)) return WaitForBarriers(args);
  WgmmaTile<F, kTokens> tile = segment.TileOf(args);
  uint32_t own_steps = 0;
  uint32_t other_steps = 0;
  WaitForBarriers(args);
  ptx::WaitForPreviousKernel();
#pragma unroll 1
  while (true) {
    const bool is_narrow = !F::kGrouped && tile.tokens < args.tile_tokens;
    const CUtensorMap& x = maps.x[is_narrow];
    const auto [box_tokens, boxes] = is_narrow ? args.wgmma.copies[1] : args.wgmma.copies[0];
    const int own_token = pairs ? blockIdx.x % 2 * box_tokens : 0;
    int tokens = pairs ? 2 * box_tokens : box_tokens;
    int first_row = tile.first_token;
    if constexpr (F::kGrouped) {
      tokens = RoundUp(tile.tokens, box_tokens);
      first_row = args.rows_of_x_row.Quotient(first_row);
    }
#pragma unroll 1
    for (int part = segment.first_step * kParts;
         part < (segment.first_step + segment.steps) * kParts; ++part) {
      const int k_slab = part / kParts * args.step_slabs;
      const int slabs = min(args.panel_slabs - k_slab, args.step_slabs);
      bool own = true;
      bool other = true;
      if constexpr (F::kBlockSparse) {
        static_assert(kParts == 1);
        if (part == segment.first_step || k_slab % 32 == 0) {
          const LiveSteps live(args, part, segment.first_step + segment.steps);
          own_steps = live.OfTile<kMostWorkers<F, kTokens>>(tile.first_panel);
          other_steps = live.OfOtherTile<kMostWorkers<F, kTokens>>(tile.first_panel);
        }
        own = (own_steps >> k_slab % 32) % 2 != 0;
        other = (other_steps >> k_slab % 32) % 2 != 0;
        if (!own && !other) continue;
      }
      const uint16_t blocks = (own ? 1 << blockIdx.x % 2 : 0) | (other ? 2 >> blockIdx.x % 2 : 0);
      ring.WaitUntilEmpty();
      if ((!F::kGrouped || kTokens == kLeastGroupedTokens) && kParts == 1 && boxes > 1) {
        if (ptx::Elected()) {
          ring.full().ArriveExpecting(args.wgmma.token_stage_bytes);
          ptx::CopyBoxes(ring.address(), x, first_row, k_slab * (kPartBytes / kBox), ring.full());
        }
      } else if (ptx::Elected()) {
        int bytes = own ? slabs * tokens * kPartBytes : 0;
        if constexpr (F::kSharesWeights && F::kScalesSums) {
          bytes += CopySpanScales<F, kTokens>(args, tile, k_slab, ring);
        }
        ring.full().ArriveExpecting(bytes);
#pragma unroll 1
        for (int byte = 0; byte < slabs * kPartBytes; byte += kBox) {
          const int column = (k_slab * kParts + part % kParts) * kPartBytes + byte * kParts;
#pragma unroll 1
          for (int token = own_token; !F::kGrouped || token < tokens;
               token += (pairs ? 2 : 1) * box_tokens) {
            const uint32_t to = ring.address() + byte * args.wgmma.stage_tokens + token * kBox;
            if (pairs) {
              ptx::CopyBoxToPair(to, x, first_row + token, column, ring.full(), blocks);
            } else {
              ptx::CopyBox(to, x, first_row + token, column, ring.full());
            }
            if (!F::kGrouped) break;  // Its boxes are as wide as its tiles.
          }
        }
      }
      ring.Advance();
    }
    tile.PrefetchFactors(args, threadIdx.x % 32);
    if (!segment.Next(args)) return;
    tile = segment.TileOf(args);
  }
}

}  // namespace quantd::cuda
