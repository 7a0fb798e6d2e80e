// Adds up the tiles that the blocks of a GEMM shared, with a warp for each cell. One block can
// draw only a small part of L2's bandwidth, so for large tiles a second launch is the lesser cost.
// It must not have PDL: its blocks would crowd onto the first multiprocessors that fall free.

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/gemm/sums.cuh"

namespace quantd::cuda {
namespace {

template <typename Sum>
__global__ void __launch_bounds__(32 * kFinishWarps, 4)
    FinishShared(const __grid_constant__ TileArgs args) {
  ptx::LetNextKernelStart();
  // The grid has a column for each tile or, if they are fewer, for each block of the GEMM. Such a
  // column takes the tile that its block was the first to share.
  const Schedule& schedule = args.schedule;
  const bool by_block = schedule.short_steps.value() >= schedule.tile_steps.value();
  const uint32_t tile =
      by_block ? schedule.tile_steps.Quotient(schedule.FirstStep(blockIdx.x + 1) - 1) : blockIdx.x;
  const Sharers sharers = schedule.SharersOf(tile);
  const int cell = blockIdx.y * kFinishWarps + threadIdx.x / 32;
  if (sharers.count == 1 || (by_block && sharers.first != blockIdx.x) || cell >= args.tile_cells)
    return;

  const TileOrder::Place place = args.order.PlaceOf(tile);
  const int token = place.token_tile * args.tile_tokens + LaneToken(cell >> args.panel_shift);
  const int panel = (place.row_tile << args.panel_shift) + (cell & ((1 << args.panel_shift) - 1));
  Cell<Sum, kMaxStrips>::template AddSharers<4>(args, sharers, cell, token < args.epilogue.m)
      .Write(args, args.epilogue, panel, token);
}

}  // namespace

const void* FinishFunction(DType operand) {
  return reinterpret_cast<const void*>(operand == DType::kInt8 ? FinishShared<int>
                                                               : FinishShared<float>);
}

}  // namespace quantd::cuda
