// What the host and the warp mainloop agree on: its variants, its plan and its arguments.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/cuda/epilogue.h"
#include "kernels/cuda/slab_layout.h"
#include "kernels/sm80/schedule.h"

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

inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 4;
inline constexpr int kMmaTokens = 8;
inline constexpr int kMaxTileTokens = 64;
// Warps exchange the sums of this many groups of kMmaTokens at a time, in a stage of the ring.
inline constexpr int kExchangedGroups = 2;
// Larger tiles that blocks share are always left to a second kernel, whose blocks have this many
// warps.
inline constexpr int kMostTokensFinishedInPlace = 16;
inline constexpr int kFinishWarps = 4;
// Integer groups are multiples of this many inputs, and a slab has at most kMaxSlabGroups.
inline constexpr int kSmallestGroup = 32;
inline constexpr int kMaxSlabGroups = 4;

// Fewer sums leave room for 12 warps on a multiprocessor instead of 8.
QUANTD_HD constexpr int RegistersFor(int tile_tokens) { return tile_tokens <= 16 ? 168 : 255; }

// The distance between tokens in shared memory. The 16 spare bytes spread them over the banks.
QUANTD_HD constexpr int TokenPitch(const SlabLayout& layout) {
  return layout.slab_inputs() * layout.operand_bytes + 16;
}

// How one GEMM is cut up. A tile is some panels by some tokens. In a step each warp multiplies one
// slab, so a block with more warps than panels splits K among them.
struct WarpPlan {
  int tile_tokens = 0;
  int tile_panels = 0;  // A power of two, and at most `warps`.
  int warps = 0;        // 4 or 8.
  int stages = 0;
  // If there are as many as tiles, each takes one. Otherwise they take equal runs of steps.
  int64_t blocks = 0;
  bool finishes_apart = false;  // Whether a second kernel adds up the tiles that blocks shared.

  bool operator==(const WarpPlan&) const = default;
};

// Everything that the host can work out is in here, since the kernel would do it in every thread.
struct WarpArgs {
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
  int tokens_offset = 0;  // Where in a stage the activations start.
  int tile_cells = 0;     // Its panels times its groups of kMmaTokens.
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
struct WarpKernel {
  Decoding decoding;
  DType operand;
  Sparsity sparsity;
  int strips;
  int tile_tokens;
  float sum_scale;       // What its decoder's sums must be multiplied by.
  const void* function;  // A __global__ void(WarpArgs).
};

// The __global__ void(WarpArgs) of finish.cu.
const void* FinishFunction(DType operand);

// The variants, by the file that compiles them.
void AddW4a16Kernels(std::vector<WarpKernel>& kernels);
void AddW4a8Kernels(std::vector<WarpKernel>& kernels);
void AddWidenedKernels(std::vector<WarpKernel>& kernels);
void AddUnpackedKernels(std::vector<WarpKernel>& kernels);
void AddBlockSparseKernels(std::vector<WarpKernel>& kernels);
void AddFp8Kernels(std::vector<WarpKernel>& kernels);

}  // namespace quantd::cuda
