#include "kernels/cuda/gemm/tile_launch.h"

#include <algorithm>
#include <array>

#include "formats/status.h"
#include "kernels/cuda/common/launch.h"
#include "kernels/cuda/common/status.h"
#include "kernels/cuda/gemm/sm90/tensor_map.h"
#include "kernels/cuda/gemm/sm90/tile_maps.h"
#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {
namespace {

// TMA writes rows of 16-bit values that start at multiples of 16 bytes.
bool CanStage(const Epilogue& epilogue) {
  return SizeOf(epilogue.dtype) == 2 && epilogue.n % 8 == 0 && epilogue.n <= INT32_MAX / 2 &&
         reinterpret_cast<uintptr_t>(epilogue.y) % 16 == 0 && epilogue.limb_shift == 0;
}

// Also settles args.wgmma.copies.
absl::StatusOr<TileMaps> MapsOf(const TileLaunch& launch, const TileGeometry& geometry,
                                TileArgs& args) {
  const TilePlan& plan = launch.plan;
  const Epilogue& out = launch.epilogue;
  TileMaps maps{};
  if (plan.has_lone_token()) return maps;
  const int whole = plan.grouped || out.m >= plan.tile_tokens ? plan.tile_tokens : 0;
  const std::array counts = {whole, plan.grouped ? 0 : out.m % plan.tile_tokens};
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts.at(i) == 0) continue;
    const TokenCopy copy = TokenCopyFor(launch.w, plan, geometry, counts.at(i), args.x_row_bytes);
    args.wgmma.copies[i] = copy;
    ABSL_ASSIGN_OR_RETURN(
        maps.x[i], MapRows(launch.x.data, args.rows_of_x_row.Quotient(out.m), args.x_row_bytes,
                           copy.tokens, BoxBytes(launch.w.layout), copy.boxes));
  }
  if (args.wgmma.stages_y) {
    ABSL_ASSIGN_OR_RETURN(maps.y,
                          MapRows(out.y, out.m, 2 * out.columns(), kStagedBoxTokens, kStagedBytes));
  }
  return maps;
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
  args.rule = launch.rule;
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
  TileMaps maps{};
  if (plan.mainloop == Mainloop::kWarpgroup) {
    ABSL_ASSIGN_OR_RETURN(maps, MapsOf(launch, geometry, args));
    if (launch.pdl) attributes.at(config.numAttrs++) = PdlAttribute();
  } else if (args.quantizes_x()) {
    config.dynamicSmemBytes += LoneTokenBytes(launch.w);
  }
  if (plan.pairing != Pairing::kNone) {
    const auto blocks = static_cast<unsigned>(plan.cluster_blocks());
    attributes.at(config.numAttrs++) = {.id = cudaLaunchAttributeClusterDimension,
                                        .val = {.clusterDim = {blocks, 1, 1}}};
  }
  std::array<void*, 2> arguments = {&args, &maps};
  ABSL_RETURN_IF_ERROR(ToStatus(
      cudaLaunchKernelExC(&config, launch.variant.function, arguments.data()), "multiplying"));
  if (!plan.finishes_apart) return absl::OkStatus();
  const dim3 grid(std::min(geometry.tiles, plan.blocks), CeilDiv(args.tile_cells, kFinishWarps));
  return ToStatus(cudaLaunchKernel(FinishFunction(launch.variant.operand), grid,
                                   dim3(32 * kFinishWarps), arguments.data(), 0, stream),
                  "adding partial sums");
}

}  // namespace quantd::cuda
