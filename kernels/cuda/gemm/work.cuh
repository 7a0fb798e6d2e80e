// The terms in which the parts of the tiled mainloops speak of their work.

#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cuda/gemm/decoders.cuh"
#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

// All that a variant knows of its weights at compile time.
template <Decoder D, Sparsity kSparsityArg = Sparsity::kDense, int kStripsArg = kMaxStrips,
          bool kForWarpgroups = false>
struct Format {
  using Decoder = D;
  using Sum = SumOf<D::kOperand>;
  static constexpr Sparsity kSparsity = kSparsityArg;
  static constexpr int kStrips = kStripsArg;
  static constexpr bool kTwoOfFour = kSparsity == Sparsity::kTwoOfFour;
  static constexpr bool kBlockSparse = kSparsity == Sparsity::kBlock;
  static constexpr bool kFp8 = D::kOperand == DType::kE4m3;
  static constexpr bool kScalesSums = D::kDecoding == Decoding::kE4m3Blocks;
  static constexpr bool kHasFloat32Scales =
      D::kDecoding == Decoding::kInt4Centred || D::kDecoding == Decoding::kUInt8Centred;
  static_assert(kStrips == kMaxStrips || (D::kParamBytes == 0 && !kTwoOfFour));

  // The layout with the smallest groups and the most planes that the decoder takes.
  QUANTD_HD static constexpr SlabLayout Layout() {
    return {.code_bits = D::kCodeBits,
            .operand_bytes = SizeOf(D::kOperand),
            .two_of_four = kTwoOfFour,
            .block_sparse = kBlockSparse,
            .for_warpgroups = kForWarpgroups,
            .picks_from_tables = D::kDecoding == Decoding::kInt4Table,
            .splits_signs = D::kDecoding == Decoding::kE2m1,
            .strips = kStrips,
            .param_bytes = D::kParamBytes,
            .param_planes = D::kParamPlanes,
            .param_shift = std::countr_zero(static_cast<unsigned>(D::kParamInputs))};
  }

  // The A operands of a strip, in a unit and in a slab.
  static constexpr int kUnitFragments = Layout().unit_codes() / Layout().fragment_codes();
  static constexpr int kFragments = Layout().depth() * kUnitFragments;
  // What goes with one of them: inputs, bytes of each token, and bytes of metadata for all strips.
  static constexpr int kFragmentInputs = Layout().slab_inputs() / kFragments;
  static constexpr int kFragmentTokenBytes = kFragmentInputs * SizeOf(D::kOperand);
  static constexpr int kFragmentMetaBytes = Layout().rows() * Layout().fragment_codes() / 4;

  // Whether a fragment may have other scales than the one before it.
  __device__ static constexpr bool StartsGroup(int fragment) {
    return D::kParamBytes > 0 && fragment * kFragmentInputs % D::kParamInputs == 0;
  }
  __device__ static int ParamOffset(const TileArgs& args, int fragment) {
    const int input = fragment * kFragmentInputs;
    return D::kParamInputs < kSmallestGroup ? Layout().ParamOffset(input)
                                            : args.param_offsets[input / kSmallestGroup];
  }

  template <typename Function>
  static TileKernel Describe(Mainloop mainloop, int tokens, int workers, Function* function) {
    return {mainloop,  D::kDecoding, D::kOperand,
            kSparsity, kStrips,      tokens,
            workers,   D::kSumScale, reinterpret_cast<const void*>(function)};
  }
};

// A thread's place among the block's workers, each of kWorkerWarps warps.
template <int kWorkerWarps>
struct Role {
  int lane;
  int worker;
  int warp;    // Of its worker.
  int panel;   // Of the tile.
  int k_slab;  // Of the step.

  __device__ explicit Role(const TileArgs& args) : lane(threadIdx.x % 32) {
    // wgmma takes its addresses from uniform registers, and the shuffle tells the compiler that all
    // lanes agree.
    const uint32_t of_block =
        kWorkerWarps == 1 ? threadIdx.x / 32 : __shfl_sync(~0U, threadIdx.x / 32, 0);
    worker = of_block / kWorkerWarps;
    warp = of_block % kWorkerWarps;
    panel = worker & ((1 << args.panel_shift) - 1);
    k_slab = worker >> args.panel_shift;
  }

  // The warps of a panel take turns at finishing its cells.
  __device__ int turn() const { return k_slab * kWorkerWarps + warp; }
  __device__ static int turns(const TileArgs& args) { return args.step_slabs * kWorkerWarps; }
  // Where in a tile the panel's cell for a group of tokens is.
  __device__ int CellOf(const TileArgs& args, int group) const {
    return group * args.tile_panels + panel;
  }
};

template <typename F, int kTokens>
struct Tile {
  int first_panel;
  int first_token;
  int tokens;

  __device__ Tile(const TileArgs& args, uint32_t index) {
    // Smaller tiles are only for calls that fit one.
    const TileOrder::Place place =
        kTokens < 32 ? TileOrder::Place{index, 0} : args.order.PlaceOf(index);
    first_panel = place.row_tile * args.tile_panels;
    first_token = place.token_tile * kTokens;
    tokens = min(args.epilogue.m - first_token, kTokens);
  }

  // Of each of its panels.
  __device__ int Slabs(const TileArgs& args) const {
    if constexpr (!F::kBlockSparse) return args.panel_slabs;
    return args.panel_starts[first_panel + 1] - args.panel_starts[first_panel];
  }

  // Otherwise the epilogue would end the kernel with a trip to memory.
  __device__ void PrefetchFactors(const TileArgs& args) const {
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
  __device__ explicit Segment(const TileArgs& args) : steps(args.schedule.tile_steps.value()) {
    const Schedule& schedule = args.schedule;
    if constexpr (F::kBlockSparse) {
      // An empty panel takes one idle step, and so still gets its bias.
      steps = max(CeilDiv(Tile<F, kTokens>(args, tile).Slabs(args), args.step_slabs), 1);
    } else if (schedule.stream_k) {
      const uint32_t first = schedule.FirstStep(blockIdx.x);
      const int all = schedule.FirstStep(blockIdx.x + 1) - first;
      tile = schedule.tile_steps.Quotient(first);
      first_step = schedule.tile_steps.Remainder(first);
      steps = min(steps - first_step, all);
      later_steps = all - steps;
    } else if (args.wgmma.pairing == Pairing::kSplitsInputs) {
      tile /= 2;
      first_step = blockIdx.x % 2 * (steps / 2);
      steps = (steps + blockIdx.x % 2) / 2;
    }
  }

  __device__ bool Next(const TileArgs& args) {
    if (later_steps == 0) {
      if (args.schedule.stream_k || tile + gridDim.x >= args.schedule.tiles) return false;
      tile += gridDim.x;
      first_step = 0;
      steps = args.schedule.tile_steps.value();
      return true;
    }
    ++tile;
    first_step = 0;
    steps = min(later_steps, args.schedule.tile_steps.value());
    later_steps -= steps;
    return true;
  }

  // Whether its sums must go through global memory, to meet those of other blocks.
  __device__ bool IsShared(const TileArgs& args) const {
    return !F::kBlockSparse && args.schedule.stream_k && steps != args.schedule.tile_steps.value();
  }

  template <int kWarps>
  __device__ int FirstSlab(const TileArgs& args, const Role<kWarps>& role) const {
    return first_step * args.step_slabs + role.k_slab;
  }

  // In how many of the steps a worker has a slab.
  template <int kWarps>
  __device__ int StepsWithSlab(const TileArgs& args, const Role<kWarps>& role,
                               const Tile<F, kTokens>& of) const {
    if (of.first_panel + role.panel >= args.panels) return 0;
    return FirstSlab(args, role) + (steps - 1) * args.step_slabs < of.Slabs(args) ? steps
                                                                                  : steps - 1;
  }
};

}  // namespace quantd::cuda
