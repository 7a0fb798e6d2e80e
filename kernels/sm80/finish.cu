// Adds up the tiles that the blocks of a warp GEMM shared, with a warp for each cell. One block can
// draw only a small part of L2's bandwidth, so for large tiles a second launch is the lesser cost.

#include "kernels/sm80/sums.cuh"

namespace quantd::cuda {
namespace {

// blockIdx.x stands for the GEMM's block of that number, and takes the tile that it was the first
// to share, if there is one.
template <typename Sum>
__global__ void __launch_bounds__(32 * kFinishWarps, 1)
    FinishShared(const __grid_constant__ WarpArgs args) {
  const Schedule& schedule = args.schedule;
  const uint32_t tile = schedule.tile_steps.Quotient(schedule.FirstStep(blockIdx.x + 1) - 1);
  const Sharers sharers = schedule.SharersOf(tile);
  const int cell = blockIdx.y * kFinishWarps + threadIdx.x / 32;
  if (sharers.first != blockIdx.x || sharers.count == 1 || cell >= args.tile_cells) return;

  const int tile_tokens = (args.tile_cells >> args.panel_shift) * kMmaTokens;
  const int token =
      args.token_tiles.Remainder(tile) * tile_tokens + LaneToken(cell >> args.panel_shift);
  const int panel = (args.token_tiles.Quotient(tile) << args.panel_shift) +
                    (cell & ((1 << args.panel_shift) - 1));
  if (token >= args.epilogue.m) return;
  Cell<Sum, kMaxStrips>::template AddSharers<8>(args, sharers, cell).Write(args, panel, token);
}

}  // namespace

const void* FinishFunction(DType operand) {
  return reinterpret_cast<const void*>(operand == DType::kInt8 ? FinishShared<int>
                                                               : FinishShared<float>);
}

}  // namespace quantd::cuda
