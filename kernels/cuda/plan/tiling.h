// What the host and the two tiled mainloops agree on: their variants, plans and arguments.
//
// Both cut Y into tiles of some panels by some tokens. A *worker*, which is a warp in one and a
// warpgroup in the other, multiplies one slab in a *step*. A block with more workers than its tile
// has panels splits K among them.

#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "formats/rules/activations.h"
#include "kernels/cuda/common/epilogue.h"
#include "kernels/cuda/common/routed_rows.h"
#include "kernels/cuda/layout/slab_layout.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "kernels/cuda/plan/schedule.h"

namespace quantd::cuda {

// The decoders, which are in kernels/cuda/gemm.
enum class Decoding : uint8_t {
  kAsStored,
  kInt4Scaled,
  kInt4Fused,
  kInt4Shifted,
  kInt4Rescaled,
  kInt4RescaledClamped,
  kInt4ToE4m3,
  kInt4Table,
  kE2m1,
  kUInt8Scaled,
  kE4m3,
  kE4m3Blocks,
  kInt4Centred,
  kUInt8Centred,
  kE2m1InSpans,
  kE2m1Table,
  kE2m1TableInSpans,
  kE2m1Unscaled,
  kE2m1UnscaledInSpans,
};

inline constexpr float kFusedScaleLimit = 0.5F;

// The decoder that reads the same slabs, whatever their scales are.
constexpr Decoding GeneralOf(Decoding decoding) {
  using enum Decoding;
  if (decoding == kInt4Fused) return kInt4Scaled;
  return decoding == kInt4Rescaled ? kInt4RescaledClamped : decoding;
}

// As in SlabLayout.
QUANTD_HD constexpr bool PicksFromTables(Decoding decoding) {
  using enum Decoding;
  return decoding == kInt4Table || decoding == kE2m1Table || decoding == kE2m1TableInSpans;
}
QUANTD_HD constexpr bool SplitsSigns(Decoding decoding) {
  using enum Decoding;
  return decoding == kE2m1 || decoding == kE2m1InSpans || decoding == kE2m1Table ||
         decoding == kE2m1TableInSpans || decoding == kE2m1Unscaled ||
         decoding == kE2m1UnscaledInSpans;
}

inline constexpr int kMmaTokens = 8;
inline constexpr int kWarpgroupWarps = 4;
// Single warps exchange the sums of this many groups of kMmaTokens at a time.
inline constexpr int kExchangedCells = 2;
// Larger tiles that blocks share are always left to a second kernel, whose blocks have this many
// warps.
inline constexpr int kMostTokensFinishedInPlace = 32;
inline constexpr int kFinishWarps = 4;
// Integer groups are multiples of this many inputs, and a slab has at most kMaxSlabGroups.
inline constexpr int kSmallestGroup = 32;
inline constexpr int kMaxSlabGroups = 4;

// Of the activations that meet a slab, for one token.
QUANTD_HD constexpr int TokenBytes(const SlabLayout& layout) {
  return layout.slab_inputs() * layout.operand_bytes;
}

// The warp mainloop. Fewer sums leave room for 12 warps on a multiprocessor instead of 8.
QUANTD_HD constexpr int RegistersFor(int tile_tokens) { return tile_tokens <= 16 ? 168 : 255; }
inline constexpr int kMostWarps = 8;
// FP8 products, and those that are still to be scaled, are `staged`: they need registers of their
// own before they join the sums.
QUANTD_HD constexpr int MostWarpTokens(bool staged) { return staged ? 32 : 64; }
// The distance between its tokens in shared memory. The 16 spare bytes spread them over the banks.
QUANTD_HD constexpr int TokenPitch(const SlabLayout& layout) { return TokenBytes(layout) + 16; }

// The warpgroup mainloop. FP8 tensor cores keep too few bits to carry a long sum, so workers add
// their accumulators to float32 totals after each slab. So do those whose sums are to be scaled.
inline constexpr int kMostWgmmaTokens = 256;
// Sums that are scaled after each slab need registers for their scales too.
QUANTD_HD constexpr int MostWgmmaTokens(bool scales_sums) {
  return scales_sums ? kMostWgmmaTokens / 2 : kMostWgmmaTokens;
}
// A variant is compiled for a power of two of tokens. It has loops for several *widths* up to
// that, and each tile takes the narrowest that holds its tokens.
inline constexpr int kWidthStep = 16;
QUANTD_HD constexpr int CompiledTokens(int tile_tokens) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(tile_tokens)));
}
QUANTD_HD constexpr bool HasWidth(int compiled_tokens, int width, bool sparse, bool grouped) {
  if (sparse) return width == compiled_tokens || (width > 64 && 4 * width == 3 * compiled_tokens);
  if (grouped) {
    return 4 * width >= compiled_tokens && (width <= 96 || width == 144 || width % 32 == 0);
  }
  return 2 * width > compiled_tokens && (width <= 160 || width % 32 == 0);
}
// Without experts, the variant with tiles of this width is for one token, which it keeps whole in
// shared memory. That of the warp mainloop does so only if it quantizes the token.
inline constexpr int kLoneTokenWidth = kMmaTokens;
inline constexpr int kMostLoneTokenBytes = 64 << 10;
// The room for that token. Tensor cores read on, for the other columns.
constexpr int LoneTokenBytes(const SlabMatrix& w) {
  return RoundUp(w.k_slabs * TokenBytes(w.layout) + 256, 1024);
}
// Of a variant for experts. A plan's tiles may be narrower.
inline constexpr int kLeastGroupedTokens = 32;
// As many as have registers for their sums and their decoder.
QUANTD_HD constexpr int MostWorkers(int tile_tokens, bool with_totals) {
  return tile_tokens * (with_totals ? 2 : 1) < kMostWgmmaTokens ? 4 : 2;
}
// Sparse weights need the most of x for each product. If they need no decoding, a variant with few
// registers shares the widest tile's among three workers. For 16-bit blocks that does not pay.
QUANTD_HD constexpr bool HasLowRegistersVariant(const SlabLayout& layout) {
  return layout.code_bits == 8 * layout.operand_bytes &&
         (layout.two_of_four || (layout.block_sparse && layout.code_bits == 8));
}
// Its activations come in boxes of all the tile's tokens by this many bytes.
QUANTD_HD constexpr int BoxBytes(const SlabLayout& layout) {
  return TokenBytes(layout) < 128 ? TokenBytes(layout) : 128;
}
// In how many stages the activations of a step come. Large ones would leave room for too few.
QUANTD_HD constexpr int StepParts(const SlabLayout& layout, int tile_tokens) {
  return tile_tokens >= 128 ? TokenBytes(layout) / BoxBytes(layout) : 1;
}

// With TilePlan::shares_weights, a worker takes this many tokens at a time, and a tile has two or
// three workers. A stage holds the tile's tokens, the codes of both panels and, for block-wise FP8,
// all their scales.
inline constexpr int kWorkerTokens = 64;
inline constexpr int kSharedPanels = 2;
inline constexpr int kMostSharingWorkers = 3;
inline constexpr int kStageScaleBytes = 2048;

// Tiles of at least so many tokens can stage their results: 16 bits for each row of a panel.
inline constexpr int kLeastStagedTokens = 64;
inline constexpr int kStagedBoxTokens = 16;
inline constexpr int kStagedBytes = 2 * kMaxStrips * kStripRows;

// What the blocks of a cluster do together.
enum class Pairing : uint8_t {
  kNone,
  kSharesTokens,  // The tiles of two have the same tokens, of which each fetches half for both.
  kSplitsInputs,  // They have one tile, and an equal part of its steps each.
};

// How one GEMM is cut up.
struct TilePlan {
  Mainloop mainloop = Mainloop::kWarp;
  int tile_tokens = 0;
  int tile_panels = 0;  // A power of two that divides `workers`, or all of them.
  int workers = 0;
  int stages = 0;
  int64_t blocks = 0;
  bool stream_k = false;        // Whether blocks take equal runs of steps, or whole tiles in turn.
  bool finishes_apart = false;  // Whether a second kernel adds up the tiles that blocks shared.
  // For warpgroups only. Their `stages` hold weights, and activations have a ring of their own.
  int token_stages = 0;
  Pairing pairing = Pairing::kNone;
  bool stages_y = false;  // Whether results wait in shared memory on their way to y.
  int splits = 1;         // With kSplitsInputs, the blocks of a cluster.
  // For fp8: whether the workers divide the tile's tokens, and not its panels.
  bool shares_weights = false;
  bool grouped = false;  // Whether its tiles are those of RoutedRows.

  int worker_warps() const { return mainloop == Mainloop::kWarp ? 1 : kWarpgroupWarps; }
  int step_slabs() const { return workers / tile_panels; }
  int cluster_blocks() const { return pairing == Pairing::kSharesTokens ? 2 : splits; }
  // Of the variant that runs it.
  int compiled_tokens() const {
    if (mainloop == Mainloop::kWarp) return tile_tokens;
    if (shares_weights) return tile_tokens;
    return CompiledTokens(std::max(tile_tokens, grouped ? kLeastGroupedTokens : 0));
  }
  bool has_lone_token() const {
    return mainloop == Mainloop::kWarpgroup && !grouped && tile_tokens == kLoneTokenWidth;
  }
  // Whether several workers have sums for the same place.
  bool exchanges() const { return step_slabs() > 1 || pairing == Pairing::kSplitsInputs; }
  bool operator==(const TilePlan&) const = default;
};

// What createpolicy gives for all of the accesses, with evict_first and with evict_normal.
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;

// The first weights that the blocks of a GEMM will ask for: the starts of evenly spaced runs.
struct FirstSlabs {
  int64_t pitch = 0;
  uint32_t runs = 0;
  int bytes = 0;  // Of each.
};

// What one copy of activations fetches.
struct TokenCopy {
  int tokens = 0;
  int boxes = 1;  // One, or all of a stage.
};

// The arguments that only the warpgroup mainloop has. Its shared memory holds the ring of
// activations, then scratch, then a ring of slabs for each worker, then the rings' barriers.
struct WgmmaArgs {
  int token_stages = 0;
  int token_stage_bytes = 0;
  int stage_tokens = 0;  // How many a box of a stage has room for.
  TokenCopy copies[2];   // For whole tiles, and for the narrower one at the end of x.
  int staged_bytes = 0;  // Of one panel's results.
  Divisor splits;
  int scratch_offset = 0;
  int barriers_offset = 0;
  Pairing pairing = Pairing::kNone;
  bool stages_y = false;
  uint64_t slab_policy = 0;  // For L2.
  const LiveSlabs* live = nullptr;
};

// Everything that the host can work out is in here, since the kernel would do it in every thread.
struct TileArgs {
  const std::byte* slabs = nullptr;
  FirstSlabs first_slabs;  // Only for warpgroups.
  const std::byte* x = nullptr;
  int x_row_bytes = 0;  // A multiple of 16.
  int slab_bytes = 0;
  int panel_slabs = 0;
  int panels = 0;
  int tile_tokens = 0;
  int tile_panels = 0;
  int panel_shift = 0;  // Its logarithm, rounded up.
  int step_slabs = 0;   // Of one panel.
  int workers = 0;
  int stages = 0;
  int stage_bytes = 0;
  int slabs_offset = 0;   // Where the warpgroups' rings of slabs start.
  int tokens_offset = 0;  // Where the activations start in a stage of the warp mainloop.
  int tile_cells = 0;     // Its panels times its groups of kMmaTokens.
  float sum_scale = 1;
  bool has_second_plane = false;
  int param_offsets[kMaxSlabGroups] = {};
  TileOrder order;
  Schedule schedule;
  WgmmaArgs wgmma;
  Epilogue epilogue;
  void* partial_sums = nullptr;  // Two tiles for each block.
  // One for each block, zero between launches. Null leaves shared tiles to FinishFunction.
  uint32_t* arrivals = nullptr;
  // As in SlabMatrix.
  const int32_t* panel_starts = nullptr;
  const int32_t* runs = nullptr;
  PanelGaps gaps;
  const float* span_scales = nullptr;  // As in Operands.
  // For a grouped GEMM. `panels` are then those of one expert.
  ExpertTileOrder expert_order;
  const int32_t* expert_tile_count = nullptr;
  const ExpertTile* expert_tiles = nullptr;
  Routes unsorted;        // As in RoutedRows; only for warpgroups.
  Divisor rows_of_x_row;  // How many consecutive rows take the same row of x.
  // With a lone token, and unless its type is kFloat: how the kernel quantizes x. It then writes
  // the token's scales too.
  ActivationRule rule;

  QUANTD_HD bool quantizes_x() const { return rule.type != ActivationType::kFloat; }
};

// One compiled variant.
struct TileKernel {
  Mainloop mainloop;
  Decoding decoding;
  DType operand;
  Sparsity sparsity;
  int strips;
  int tile_tokens;
  int most_workers;
  bool shares_weights;
  bool grouped;
  float sum_scale;       // What its decoder's sums must be multiplied by.
  const void* function;  // A __global__ void(TileArgs); warpgroups also take TileMaps.
};

// The __global__ void(TileArgs) of finish.cu.
const void* FinishFunction(DType operand);

// The variants, by the file that compiles them.
void AddW4a16Kernels(std::vector<TileKernel>& kernels);
void AddW4a8Kernels(std::vector<TileKernel>& kernels);
void AddWidenedKernels(std::vector<TileKernel>& kernels);
void AddUnpackedKernels(std::vector<TileKernel>& kernels);
void AddBlockSparseKernels(std::vector<TileKernel>& kernels);
void AddByteKernels(std::vector<TileKernel>& kernels);
void AddCentredKernels(std::vector<TileKernel>& kernels);
void AddFp8Kernels(std::vector<TileKernel>& kernels);
void AddW4a16WgmmaKernels(std::vector<TileKernel>& kernels);
void AddW4a8WgmmaKernels(std::vector<TileKernel>& kernels);
void AddMinifloatWgmmaKernels(std::vector<TileKernel>& kernels);
void AddMxfp4WgmmaKernels(std::vector<TileKernel>& kernels);
void AddByteWgmmaKernels(std::vector<TileKernel>& kernels);
void AddFp8WgmmaKernels(std::vector<TileKernel>& kernels);
void AddCentredWgmmaKernels(std::vector<TileKernel>& kernels);
void AddUnpackedWgmmaKernels(std::vector<TileKernel>& kernels);
void AddTwoOfFourWgmmaKernels(std::vector<TileKernel>& kernels);
void AddBlockSparseWgmmaKernels(std::vector<TileKernel>& kernels);

}  // namespace quantd::cuda
