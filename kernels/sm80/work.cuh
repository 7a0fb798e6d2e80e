// The terms in which the parts of the warp mainloop speak of their work.

#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cuda/decoders.cuh"
#include "kernels/sm80/warp_kernel.h"

namespace quantd::cuda {

// All that a variant knows of its weights at compile time.
template <Decoder D, Sparsity kSparsityArg = Sparsity::kDense, int kStripsArg = kMaxStrips>
struct Format {
  using Decoder = D;
  using Sum = SumOf<D::kOperand>;
  static constexpr Sparsity kSparsity = kSparsityArg;
  static constexpr int kStrips = kStripsArg;
  static constexpr bool kTwoOfFour = kSparsity == Sparsity::kTwoOfFour;
  static constexpr bool kBlockSparse = kSparsity == Sparsity::kBlock;
  static_assert(kStrips == kMaxStrips || (D::kParamBytes == 0 && !kTwoOfFour));

  // The layout with the smallest groups and the most planes that the decoder takes.
  QUANTD_HD static constexpr SlabLayout Layout() {
    return {.code_bits = D::kCodeBits,
            .operand_bytes = SizeOf(D::kOperand),
            .two_of_four = kTwoOfFour,
            .strips = kStrips,
            .param_bytes = D::kParamBytes,
            .param_planes = D::kParamPlanes,
            .param_shift = std::countr_zero(static_cast<unsigned>(D::kParamInputs))};
  }
};

// A thread's place in its block.
struct Role {
  int lane;
  int warp;
  int panel;   // Of the tile.
  int k_slab;  // Of the step.

  __device__ explicit Role(const WarpArgs& args)
      : lane(threadIdx.x % 32),
        warp(threadIdx.x / 32),
        panel(warp & ((1 << args.panel_shift) - 1)),
        k_slab(warp >> args.panel_shift) {}
};

// Tokens vary fastest, so that blocks which run together share their weights through L2.
template <typename F, int kTokens>
struct Tile {
  int first_panel;
  int first_token;
  int tokens;

  __device__ Tile(const WarpArgs& args, uint32_t index)
      : first_panel(args.token_tiles.Quotient(index) << args.panel_shift),
        first_token(args.token_tiles.Remainder(index) * kTokens),
        tokens(min(args.epilogue.m - first_token, kTokens)) {}

  // Of each of its panels.
  __device__ int Slabs(const WarpArgs& args) const {
    if constexpr (!F::kBlockSparse) return args.panel_slabs;
    return args.panel_starts[first_panel + 1] - args.panel_starts[first_panel];
  }

  // Otherwise the epilogue would end the kernel with a trip to memory.
  __device__ void PrefetchFactors(const WarpArgs& args) const {
    constexpr int kSectorFloats = 8;
    const int offset = threadIdx.x * kSectorFloats;
    const int row = first_panel * F::Layout().rows() + offset;
    if (offset >= F::Layout().rows() << args.panel_shift || row >= args.epilogue.n) return;
    if (args.epilogue.channel_scales != nullptr)
      ptx::PrefetchToL2(args.epilogue.channel_scales + row);
    if (args.epilogue.bias != nullptr) ptx::PrefetchToL2(args.epilogue.bias + row);
  }
};

// The steps that this block does of one tile.
template <typename F, int kTokens>
struct Segment {
  uint32_t tile = blockIdx.x;
  int first_step = 0;
  int steps;
  int later_steps = 0;  // Those of the block's further segments.

  // The block's first.
  __device__ explicit Segment(const WarpArgs& args) : steps(args.schedule.tile_steps.value()) {
    const Schedule& schedule = args.schedule;
    if constexpr (F::kBlockSparse) {
      // An empty panel takes one idle step, and so still gets its bias.
      steps = max(CeilDiv(Tile<F, kTokens>(args, tile).Slabs(args), args.step_slabs), 1);
    } else if (schedule.shares_tiles) {
      const uint32_t first = schedule.FirstStep(blockIdx.x);
      const int all = schedule.FirstStep(blockIdx.x + 1) - first;
      tile = schedule.tile_steps.Quotient(first);
      first_step = schedule.tile_steps.Remainder(first);
      steps = min(steps - first_step, all);
      later_steps = all - steps;
    }
  }

  __device__ bool Next(const WarpArgs& args) {
    if (later_steps == 0) return false;
    ++tile;
    first_step = 0;
    steps = min(later_steps, args.schedule.tile_steps.value());
    later_steps -= steps;
    return true;
  }

  __device__ bool IsWholeTile(const WarpArgs& args) const {
    return F::kBlockSparse || steps == args.schedule.tile_steps.value();
  }

  __device__ int FirstSlab(const WarpArgs& args, const Role& role) const {
    return first_step * args.step_slabs + role.k_slab;
  }

  // In how many of the steps a warp has a slab.
  __device__ int StepsWithSlab(const WarpArgs& args, const Role& role,
                               const Tile<F, kTokens>& of) const {
    if (of.first_panel + role.panel >= args.panels) return 0;
    return FirstSlab(args, role) + (steps - 1) * args.step_slabs < of.Slabs(args) ? steps
                                                                                  : steps - 1;
  }
};

}  // namespace quantd::cuda
