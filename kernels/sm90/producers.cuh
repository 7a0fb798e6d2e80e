// The warps that fill the rings. All lanes of one walk the block's steps, and one starts the
// copies.

#pragma once

#include "kernels/sm90/rings.cuh"

namespace quantd::cuda {

// Feeds workers `first` and, if there is one, `first` + 2. It never waits for the previous kernel.
template <typename F, int kTokens>
__device__ void ProduceSlabs(const TileArgs& args, uint32_t shared, int first) {
  constexpr int kOwnWorkers = CeilDiv(kMostWorkers<F, kTokens>, 2);
  Ring rings[] = {Ring::OfSlabs(args, shared, first), Ring::OfSlabs(args, shared, first + 2)};
  GroupSegment<F, kTokens> segment(args);
  int first_panel = GroupTile<F, kTokens>(args, segment.tile).first_panel;
  WaitForBarriers(args);
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (; segment.steps > 0; --segment.steps, ++segment.first_step) {
#pragma unroll
      for (int i = 0; i < kOwnWorkers; ++i) {
        const int worker = first + 2 * i;
        const int64_t slab =
            SlabAt<F>(args, first_panel + (worker & ((1 << args.panel_shift) - 1)),
                      segment.first_step * args.step_slabs + (worker >> args.panel_shift));
        if (slab < 0 || worker >= args.workers) continue;
        Ring& ring = rings[i];
        ring.WaitUntilEmpty();
        if (ptx::Elected()) {
          ring.full().ArriveExpecting(args.slab_bytes);
          ptx::CopyBulk(ring.address(), args.slabs + slab * args.slab_bytes, args.slab_bytes,
                        ring.full());
        }
        ring.Advance();
      }
    }
    if (!segment.Next(args)) return;
    first_panel = GroupTile<F, kTokens>(args, segment.tile).first_panel;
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
  const bool pairs = args.group.pairing == Pairing::kSharesTokens;
  const int own_token = pairs ? blockIdx.x % 2 * args.group.box_tokens : 0;
  const int slab_bytes = (pairs ? 2 : 1) * args.group.box_tokens * kPartBytes;
  Ring ring = Ring::OfTokens(args, shared);
  GroupSegment<F, kTokens> segment(args);
  GroupTile<F, kTokens> tile(args, segment.tile);
  NeededSteps needed{};
  WaitForBarriers(args);
  ptx::WaitForPreviousKernel();
#pragma unroll 1
  while (true) {
#pragma unroll 1
    for (int part = segment.first_step * kParts;
         part < (segment.first_step + segment.steps) * kParts; ++part) {
      const int place = part / kParts * args.step_slabs;
      const int slabs = min(args.panel_slabs - place, args.step_slabs);
      bool own = true;
      bool other = true;
      if constexpr (F::kBlockSparse) {
        static_assert(kParts == 1);
        const int bit = (part - segment.first_step) % 32;
        if (bit == 0) needed = StepsWithTokens<F, kTokens>(args, segment, part, tile.first_panel);
        own = (needed.own >> bit) % 2 != 0;
        other = (needed.other >> bit) % 2 != 0;
        if (!own && !other) continue;
      }
      const uint16_t blocks = (own ? 1 << blockIdx.x % 2 : 0) | (other ? 2 >> blockIdx.x % 2 : 0);
      ring.WaitUntilEmpty();
      if (ptx::Elected()) {
        ring.full().ArriveExpecting(own ? slabs * slab_bytes : 0);
#pragma unroll 1
        for (int byte = 0; byte < slabs * kPartBytes; byte += kBox) {
          const uint32_t to = ring.address() + byte * kTokens + own_token * kBox;
          const int column = (place * kParts + part % kParts) * kPartBytes + byte * kParts;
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
