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
  static constexpr bool kScalesSums =
      D::kDecoding == Decoding::kE4m3Blocks || D::kDecoding == Decoding::kE2m1InSpans ||
      D::kDecoding == Decoding::kE2m1TableInSpans || D::kDecoding == Decoding::kE2m1UnscaledInSpans;
  static constexpr bool kHasFloat32Scales =
      D::kDecoding == Decoding::kInt4Centred || D::kDecoding == Decoding::kUInt8Centred ||
      D::kDecoding == Decoding::kE2m1Unscaled || D::kDecoding == Decoding::kE2m1UnscaledInSpans;
  static constexpr bool kKeepsTotals = kFp8 || kHasFloat32Scales;  // On warpgroups.
  static constexpr bool kGrouped = false;
  static constexpr bool kSharesWeights = false;
  static_assert(kStrips == kMaxStrips || (D::kParamBytes == 0 && !kTwoOfFour));

  // The layout with the smallest groups and the most planes that the decoder takes.
  QUANTD_HD static constexpr SlabLayout Layout() {
    return {.code_bits = D::kCodeBits,
            .operand_bytes = SizeOf(D::kOperand),
            .two_of_four = kTwoOfFour,
            .block_sparse = kBlockSparse,
            .for_warpgroups = kForWarpgroups,
            .picks_from_tables = PicksFromTables(D::kDecoding),
            .splits_signs = SplitsSigns(D::kDecoding),
            .swizzles_rows = kForWarpgroups && kFp8 && D::kCodeBits == 8,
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
};

// Marks a format's variant for a grouped GEMM.
template <typename F>
struct Grouped : F {
  static constexpr bool kGrouped = true;
};

template <typename F, typename Function>
TileKernel DescribeVariant(Mainloop mainloop, int tokens, int workers, Function* function) {
  using D = typename F::Decoder;
  return {mainloop,
          D::kDecoding,
          D::kOperand,
          F::kSparsity,
          F::kStrips,
          tokens,
          workers,
          F::kSharesWeights,
          F::kGrouped,
          D::kSumScale,
          reinterpret_cast<const void*>(function)};
}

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
  int expert = 0;

  // `token_tiles` is for a grouped GEMM.
  __device__ Tile(const TileArgs& args, uint32_t index, uint32_t token_tiles = 0) {
    if constexpr (F::kGrouped) {
      const TileOrder::Place place = args.expert_order.PlaceOf(index, token_tiles);
      const auto row = static_cast<int>(place.token_tile);
      const ExpertTile own =
          args.expert_tiles != nullptr
              ? args.expert_tiles[place.token_tile]
              : ExpertTile{args.unsorted.ExpertWith(args.unsorted.IdOf(row)), row, 1};
      // Without an expert it lies past the last panel, where there is nothing to read or write.
      first_panel = own.expert >= 0 ? place.row_tile * args.tile_panels : args.panels;
      first_token = own.first_row;
      tokens = own.rows;
      expert = max(own.expert, 0);
    } else {
      // Smaller tiles are only for calls that fit one.
      const TileOrder::Place place =
          kTokens < 32 ? TileOrder::Place{index, 0} : args.order.PlaceOf(index);
      first_panel = place.row_tile * args.tile_panels;
      first_token = place.token_tile * args.tile_tokens;
      tokens = min(args.epilogue.m - first_token, args.tile_tokens);
    }
  }

  // Which of the matrix's, or of its expert's, is its `index`-th panel. Past the end if it has
  // none. Under a gate, each panel of the first half is followed by its twin in the second.
  __device__ int Panel(const TileArgs& args, int index) const {
    const int panel = first_panel + index;
    if (!F::kGrouped || !args.epilogue.gate || panel >= args.panels) return panel;
    return panel % 2 * (args.panels / 2) + panel / 2;
  }

  // Without block sparsity.
  __device__ const std::byte* SlabAt(const TileArgs& args, int panel, int k_slab) const {
    const int64_t index = int64_t{expert * args.panels + panel} * args.panel_slabs + k_slab;
    return args.slabs + index * args.slab_bytes + (F::kGrouped ? 0 : args.gaps.At(panel));
  }

  // One that writes no token past this tile's, if that would be another expert's.
  __device__ decltype(auto) EpilogueOf(const TileArgs& args) const {
    if constexpr (F::kGrouped) {
      Epilogue own = args.epilogue.OfExpert(expert);
      own.m = first_token + tokens;
      return own;
    } else {
      return (args.epilogue);
    }
  }

  // Of each of its panels.
  __device__ int Slabs(const TileArgs& args) const {
    if constexpr (!F::kBlockSparse) return args.panel_slabs;
    return args.panel_starts[first_panel + 1] - args.panel_starts[first_panel];
  }

  // Otherwise the epilogue would start with trips to memory. A thread asks for the `sector`-th
  // sector of each kind, and no other thread of its block for the same: thousands of requests for
  // one would hold up the weights that share its slice of L2.
  __device__ void PrefetchFactors(const TileArgs& args, int sector) const {
    constexpr int kRows = F::Layout().rows();
    const Epilogue& out = EpilogueOf(args);
    const int offset = sector * (32 / sizeof(float));
    const int row = Panel(args, offset / kRows) * kRows + offset % kRows;
    if (offset < args.tile_panels * kRows && row < out.n) {
      if (out.channel_scales != nullptr) ptx::PrefetchToL1(out.channel_scales + row);
      if (out.bias != nullptr) ptx::PrefetchToL1(out.bias + row);
    }
    if (out.token_scales != nullptr && offset < tokens) {
      ptx::PrefetchToL1(out.token_scales + first_token + offset);
    }
  }
};

// The steps that this block does of one tile.
template <typename F, int kTokens>
struct Segment {
  uint32_t tile = blockIdx.x;
  int first_step = 0;
  int steps;
  int later_steps = 0;       // Those of the block's further segments.
  uint32_t token_tiles = 0;  // Of a grouped GEMM.

  // The block's first. A grouped GEMM starts only once its routes are sorted, also with PDL.
  __device__ explicit Segment(const TileArgs& args) : steps(args.schedule.tile_steps.value()) {
    const Schedule& schedule = args.schedule;
    if constexpr (F::kGrouped) {
      token_tiles = args.expert_tiles != nullptr ? ptx::LoadAcquiring(args.expert_tile_count)
                                                 : args.epilogue.m;
      token_tiles = __shfl_sync(~0U, token_tiles, 0);
    } else if constexpr (F::kBlockSparse) {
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
      const Divisor& splits = args.wgmma.splits;
      const uint32_t rank = splits.Remainder(blockIdx.x);
      tile = splits.Quotient(blockIdx.x);
      first_step = splits.Quotient(rank * steps);
      steps = splits.Quotient((rank + 1) * steps) - first_step;
    }
  }

  // False for a block of a grouped GEMM that is left without work.
  __device__ bool Exists(const TileArgs& args) const {
    return !F::kGrouped || tile < args.expert_order.Tiles(token_tiles);
  }

  __device__ Tile<F, kTokens> TileOf(const TileArgs& args) const {
    return {args, tile, token_tiles};
  }

  __device__ bool Next(const TileArgs& args) {
    if constexpr (F::kGrouped) {
      tile += gridDim.x;
      return Exists(args);
    }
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
    return !F::kBlockSparse && !F::kGrouped && args.schedule.stream_k &&
           steps != args.schedule.tile_steps.value();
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
