#include "kernels/cuda/gemm/tile_launch.h"

#include <algorithm>
#include <array>

#include "formats/status.h"
#include "kernels/cuda/common/launch.h"
#include "kernels/cuda/common/status.h"
#include "kernels/cuda/gemm/sm90/tensor_map.h"
#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {
namespace {

// TMA writes rows of 16-bit values that start at multiples of 16 bytes.
bool CanStage(const Epilogue& epilogue) {
  return SizeOf(epilogue.dtype) == 2 && epilogue.n % 8 == 0 && epilogue.n <= INT32_MAX / 2 &&
         reinterpret_cast<uintptr_t>(epilogue.y) % 16 == 0 && epilogue.limb_shift == 0;
}

}  // namespace

absl::Status LaunchTiles(const TileLaunch& launch, cudaStream_t stream) {
  const TilePlan& plan = launch.plan;
  const Epilogue& epilogue = launch.epilogue;
  const TileGeometry geometry = GeometryOf(launch.w, epilogue.m, plan);
  TileArgs args = ArgsOf(launch.w, epilogue.m, plan, geometry);
  args.x = static_cast<const std::byte*>(launch.x.data);
  args.x_row_bytes = launch.x.columns * SizeOf(launch.x.dtype);
  args.span_scales = launch.x.span_scales;
  args.expert_tile_count = launch.routed.tile_count;
  args.expert_tiles = launch.routed.tiles;
  args.unsorted = launch.routed.unsorted;
  if (launch.routed.gathers) args.rows_of_x_row = launch.routed.unsorted.top;
  args.epilogue = epilogue;
  args.partial_sums = launch.partial_sums;
  args.sum_scale = launch.variant.sum_scale;
  if (plan.stream_k && !plan.finishes_apart) args.arrivals = launch.arrivals;
  args.wgmma.stages_y &= CanStage(epilogue);

  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{.gridDim = dim3(plan.blocks),
                            .blockDim = dim3(geometry.threads),
                            .dynamicSmemBytes = static_cast<size_t>(geometry.shared_bytes),
                            .stream = stream,
                            .attrs = attributes.data()};
  CUtensorMap x_map{};
  CUtensorMap y_map{};
  if (plan.mainloop == Mainloop::kWarpgroup) {
    ABSL_ASSIGN_OR_RETURN(
        x_map, MapRows(launch.x.data, args.rows_of_x_row.Quotient(epilogue.m), args.x_row_bytes,
                       args.wgmma.box_tokens, BoxBytes(launch.w.layout)));
    if (launch.pdl) attributes.at(config.numAttrs++) = PdlAttribute();
  }
  if (args.wgmma.stages_y && !plan.grouped) {
    ABSL_ASSIGN_OR_RETURN(
        y_map, MapRows(epilogue.y, epilogue.m, 2 * epilogue.n, plan.tile_tokens, kStagedBytes));
  }
  if (plan.pairing != Pairing::kNone) {
    const auto blocks = static_cast<unsigned>(plan.cluster_blocks());
    attributes.at(config.numAttrs++) = {.id = cudaLaunchAttributeClusterDimension,
                                        .val = {.clusterDim = {blocks, 1, 1}}};
  }
  std::array<void*, 3> arguments = {&args, &x_map, &y_map};
  ABSL_RETURN_IF_ERROR(ToStatus(
      cudaLaunchKernelExC(&config, launch.variant.function, arguments.data()), "multiplying"));
  if (!plan.finishes_apart) return absl::OkStatus();
  const dim3 grid(std::min(geometry.tiles, plan.blocks), CeilDiv(args.tile_cells, kFinishWarps));
  return ToStatus(cudaLaunchKernel(FinishFunction(launch.x.dtype), grid, dim3(32 * kFinishWarps),
                                   arguments.data(), 0, stream),
                  "adding partial sums");
}

}  // namespace quantd::cuda
