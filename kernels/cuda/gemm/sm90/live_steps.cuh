// Where the panels of a block-sparse matrix have slabs.

#pragma once

#include <cstdint>

#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

// The LiveSlabs of a k_slab.
__device__ inline uint2 LiveAt(const TileArgs& args, uint32_t panel, uint32_t k_slab) {
  const uint32_t words = CeilDiv(args.panel_slabs, 32);
  return __ldg(reinterpret_cast<const uint2*>(args.wgmma.live) + uint64_t{panel} * words +
               k_slab / 32);
}

// The index in the matrix of the slab at a k_slab; negative if its block is zero.
__device__ inline int64_t LiveSlabAt(const TileArgs& args, int panel, int k_slab) {
  const uint2 live = LiveAt(args, panel, k_slab);
  const uint32_t up_to_slab = live.x << (31 - k_slab % 32);
  return up_to_slab >> 31 == 0 ? -1 : int64_t{live.y + __popc(up_to_slab) - 1};
}

// The steps of a segment that lie in one word of LiveSlabs, each as the bit of
// its first k_slab. No lane differs from another here, which keeps the mainloop in uniform
// registers.
class LiveSteps {
 public:
  // From `step` on, and before `end`.
  __device__ LiveSteps(const TileArgs& args, int step, int end)
      : args_(args),
        k_slab_(step * args.step_slabs),
        end_(min(end, ((k_slab_ | 31) + 1) >> (args.step_slabs / 2))) {}

  __device__ int end() const { return end_; }

  // Those in which a panel has the `k_slab`-th slab.
  __device__ uint32_t Of(int panel, int k_slab) const { return Steps(KSlabs(panel) >> k_slab); }

  // Those in which a tile needs activations.
  template <int kMostPanels>
  __device__ uint32_t OfTile(int first_panel) const {
    uint32_t k_slabs = 0;
#pragma unroll
    for (int i = 0; i < kMostPanels; ++i)
      k_slabs |= KSlabs(first_panel + min(i, args_.tile_panels - 1));
    if (args_.step_slabs > 1) k_slabs |= k_slabs >> 1;
    if (args_.step_slabs > 2) k_slabs |= k_slabs >> 2;
    return Steps(k_slabs);
  }

  // The same for the other block's tile, if the two share activations.
  template <int kMostPanels>
  __device__ uint32_t OfOtherTile(int first_panel) const {
    if (args_.wgmma.pairing != Pairing::kSharesTokens) return 0;
    return OfTile<kMostPanels>(first_panel + (blockIdx.x % 2 == 0 ? 1 : -1) * args_.tile_panels);
  }

 private:
  __device__ uint32_t KSlabs(int panel) const {
    return panel < args_.panels ? LiveAt(args_, panel, k_slab_).x : 0;
  }
  __device__ uint32_t Steps(uint32_t k_slabs) const {
    const uint32_t firsts = args_.step_slabs == 1   ? ~0U
                            : args_.step_slabs == 2 ? 0x55555555
                                                    : 0x11111111;
    return k_slabs & firsts << k_slab_ % 32 & ~0U >> (-end_ * args_.step_slabs & 31);
  }

  const TileArgs& args_;
  uint32_t k_slab_;
  int end_;
};

}  // namespace quantd::cuda
