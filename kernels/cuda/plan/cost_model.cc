#include "kernels/cuda/plan/cost_model.h"

#include <algorithm>
#include <cmath>

namespace quantd::cuda {

double EstimateMicroseconds(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                            const GpuLimits& limits) {
  return (plan.mainloop == Mainloop::kWarp ? EstimateWarps : EstimateGroups)(w, m, plan, limits);
}

BlockWork BusiestBlock(const TilePlan& plan, const TileGeometry& geometry) {
  const double tiles = static_cast<double>(geometry.tiles) / static_cast<double>(plan.blocks);
  const bool splits = plan.stream_k || plan.pairing == Pairing::kSplitsInputs;
  const double steps =
      splits ? std::ceil(tiles * geometry.tile_steps) : std::ceil(tiles) * geometry.tile_steps;
  const bool aligned =
      !plan.stream_k || (plan.blocks % geometry.tiles == 0 &&
                         geometry.tile_steps % (plan.blocks / geometry.tiles) == 0);
  return {steps, aligned ? std::ceil(tiles) : 1 + (steps - 1) / geometry.tile_steps,
          std::max(1 / tiles + (aligned ? 0 : 1), 2.0)};
}

int DecodeInstructions(const SlabMatrix& w) {
  if (w.layout.picks_from_tables) return 14;
  switch (w.scheme.preset) {
    case Preset::kW4a16:
      return 13;
    case Preset::kW4a8:
      return w.scheme.group_size == kPerChannel ? 3 : 17;
    case Preset::kW4afp8:
      return w.layout.operand_bytes == 1 ? 23 : 41;
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
    case Preset::kMxfp4:
    case Preset::kMxfp4afp8:
      return 15;
    case Preset::kW8a16:
      return w.float_type == DType::kBFloat16 ? 11 : 6;
    case Preset::kFp8:
      return w.layout.operand_bytes == 1 ? 0 : 9;
    case Preset::kW8a8:
    case Preset::kW16a16:
      break;
  }
  return 0;
}

double Overlapped(int power, std::initializer_list<double> parts) {
  double sum = 0;
  for (const double part : parts) sum += std::pow(part, power);
  return std::pow(sum, 1.0 / power);
}

}  // namespace quantd::cuda
