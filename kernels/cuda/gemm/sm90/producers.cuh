// The warps that fill the rings. All lanes of one walk the block's steps, and one starts the
// copies.

#pragma once

#include "kernels/cuda/gemm/sm90/live_steps.cuh"
#include "kernels/cuda/gemm/sm90/rings.cuh"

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
    const int first_panel = WgmmaTile<F, kTokens>(args, segment.tile).first_panel;
#pragma unroll
    for (int i = 0; i < kOwnWorkers; ++i) {
      const int worker = first + 2 * i;
      const int panel = first_panel + (worker & ((1 << args.panel_shift) - 1));
      const int k_slab = segment.first_step * args.step_slabs + (worker >> args.panel_shift);
      walks[i] = {panel, k_slab,
                  worker < args.workers && panel < args.panels ? args.panel_slabs - k_slab : 0,
                  args.slabs + args.gaps.At(panel) +
                      (int64_t{panel} * args.panel_slabs + k_slab) * args.slab_bytes};
    }
  };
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
          ptx::CopyBulk(ring.address(), slab, args.slab_bytes, ring.full());
        }
        ring.Advance();
      }
    }
    if (!segment.Next(args)) return;
    begin_segment();
  }
}

// A stage holds boxes as [k_slab][box]. Tokens beyond the last copy are left as they are, since
// each column of the product depends on its own token only.
template <typename F, int kTokens>
__device__ void ProduceTokens(const TileArgs& args, const CUtensorMap& x, uint32_t shared) {
  ptx::PrefetchMap(x);
  constexpr int kBox = BoxBytes(F::Layout());
  constexpr int kParts = StepParts(F::Layout(), kTokens);
  constexpr int kPartBytes = TokenBytes(F::Layout()) / kParts;
  const bool pairs = args.wgmma.pairing == Pairing::kSharesTokens;
  const int own_token = pairs ? blockIdx.x % 2 * args.wgmma.box_tokens : 0;
  const int slab_bytes = (pairs ? 2 : 1) * args.wgmma.box_tokens * kPartBytes;
  Ring ring = Ring::OfTokens(args, shared);
  WgmmaSegment<F, kTokens> segment(args);
  WgmmaTile<F, kTokens> tile(args, segment.tile);
  uint32_t own_steps = 0;
  uint32_t other_steps = 0;
  WaitForBarriers(args);
  ptx::WaitForPreviousKernel();
#pragma unroll 1
  while (true) {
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
      if (ptx::Elected()) {
        ring.full().ArriveExpecting(own ? slabs * slab_bytes : 0);
#pragma unroll 1
        for (int byte = 0; byte < slabs * kPartBytes; byte += kBox) {
          const uint32_t to = ring.address() + byte * kTokens + own_token * kBox;
          const int column = (k_slab * kParts + part % kParts) * kPartBytes + byte * kParts;
          if (pairs) {
            ptx::CopyBoxToPair(to, x, tile.first_token + own_token, column, ring.full(), blocks);
          } else {
            ptx::CopyBox(to, x, tile.first_token, column, ring.full());
          }
        }
      }
      ring.Advance();
    }
    if (!segment.Next(args)) return;
    tile = {args, segment.tile};
  }
}

}  // namespace quantd::cuda
