// What the host and the two tiled mainloops agree on: their variants, plans and arguments.
//
// Both cut Y into tiles of some panels by some tokens. A *worker*, which is a warp in one and a
// warpgroup in the other, multiplies one slab in a *step*. A block with more workers than its tile
// has panels splits K among them.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/cuda/epilogue.h"
#include "kernels/cuda/schedule.h"
#include "kernels/cuda/slab_layout.h"
#include "kernels/kernel_table.h"

namespace quantd::cuda {

// The decoders of kernels/cuda/decoders.cuh.
enum class Decoding : uint8_t {
  kAsStored,
  kInt4Scaled,
  kInt4Shifted,
  kInt4Rescaled,
  kInt4RescaledClamped,
  kInt4ToE4m3,
  kE2m1,
};

inline constexpr int kMmaTokens = 8;
inline constexpr int kGroupWarps = 4;
// Workers of so many warps exchange the sums of this many groups of kMmaTokens at a time.
QUANTD_HD constexpr int ExchangedGroups(int worker_warps) { return worker_warps == 1 ? 2 : 4; }
// Larger tiles that blocks share are always left to a second kernel, whose blocks have this many
// warps.
inline constexpr int kMostTokensFinishedInPlace = 16;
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
// FP8 products need registers of their own before they join the sums.
QUANTD_HD constexpr int MostWarpTokens(bool fp8) { return fp8 ? 32 : 64; }
// The distance between its tokens in shared memory. The 16 spare bytes spread them over the banks.
QUANTD_HD constexpr int TokenPitch(const SlabLayout& layout) { return TokenBytes(layout) + 16; }

// The warpgroup mainloop. The sums of its largest tile take half of the registers.
QUANTD_HD constexpr int ConsumersFor(int tile_tokens) { return tile_tokens == 256 ? 2 : 4; }
// Its activations come in boxes of all the tile's tokens by this many bytes.
QUANTD_HD constexpr int BoxBytes(const SlabLayout& layout) {
  return TokenBytes(layout) < 128 ? TokenBytes(layout) : 128;
}

// How one GEMM is cut up.
struct TilePlan {
  Mainloop mainloop = Mainloop::kWarp;
  int tile_tokens = 0;
  int tile_panels = 0;  // A power of two, and at most `workers`.
  int workers = 0;
  int stages = 0;
  int64_t blocks = 0;
  bool shares_tiles = false;    // Whether blocks take equal runs of steps, or whole tiles in turn.
  bool finishes_apart = false;  // Whether a second kernel adds up the tiles that blocks shared.

  int worker_warps() const { return mainloop == Mainloop::kWarp ? 1 : kGroupWarps; }
  bool operator==(const TilePlan&) const = default;
};

// Everything that the host can work out is in here, since the kernel would do it in every thread.
struct TileArgs {
  const std::byte* slabs = nullptr;
  const std::byte* x = nullptr;
  int x_row_bytes = 0;  // A multiple of 16.
  int slab_bytes = 0;
  int panel_slabs = 0;
  int panels = 0;
  int panel_shift = 0;  // The logarithm of tile_panels.
  int step_slabs = 0;   // Of one panel.
  int stages = 0;
  int stage_bytes = 0;
  // Where in a stage the slabs and the activations start.
  int slabs_offset = 0;
  int tokens_offset = 0;
  int barriers_offset = 0;
  // How many steps' weights to load before the previous kernel has ended.
  int early_steps = 0;
  int tile_cells = 0;  // Its panels times its groups of kMmaTokens.
  float sum_scale = 1;
  bool has_second_plane = false;
  int param_offsets[kMaxSlabGroups] = {};
  Divisor token_tiles;
  Schedule schedule;
  Epilogue epilogue;
  void* partial_sums = nullptr;  // Two tiles for each block.
  // One for each block, zero between launches. Null leaves shared tiles to FinishFunction.
  uint32_t* arrivals = nullptr;
  // As in SlabMatrix.
  const int32_t* panel_starts = nullptr;
  const int32_t* runs = nullptr;
};

// One compiled variant.
struct TileKernel {
  Mainloop mainloop;
  Decoding decoding;
  DType operand;
  Sparsity sparsity;
  int strips;
  int tile_tokens;
  float sum_scale;       // What its decoder's sums must be multiplied by.
  const void* function;  // A __global__ void(TileArgs), which for warpgroups also takes x's map.
};

// The __global__ void(TileArgs) of finish.cu.
const void* FinishFunction(DType operand);

// The variants, by the file that compiles them.
void AddW4a16Kernels(std::vector<TileKernel>& kernels);
void AddW4a8Kernels(std::vector<TileKernel>& kernels);
void AddWidenedKernels(std::vector<TileKernel>& kernels);
void AddUnpackedKernels(std::vector<TileKernel>& kernels);
void AddBlockSparseKernels(std::vector<TileKernel>& kernels);
void AddFp8Kernels(std::vector<TileKernel>& kernels);
void AddW4a16GroupKernels(std::vector<TileKernel>& kernels);
void AddW4a8GroupKernels(std::vector<TileKernel>& kernels);
void AddWidenedGroupKernels(std::vector<TileKernel>& kernels);
void AddUnpackedGroupKernels(std::vector<TileKernel>& kernels);

}  // namespace quantd::cuda
