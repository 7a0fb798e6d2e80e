#include "kernels/cuda/plan/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace quantd::cuda {
namespace {

constexpr double kUsableL2Bytes = 24e6;

double WeightBytes(const SlabMatrix& w) {
  return static_cast<double>(w.panels()) * w.slabs_per_panel * w.layout.slab_bytes();
}

double TokensBytes(const SlabMatrix& w, int64_t m) {
  return static_cast<double>(m) * w.k_slabs * TokenBytes(w.layout);
}

TileLoad LoadOf(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                const TileGeometry& geometry) {
  const double w_bytes = WeightBytes(w);
  const double x_bytes = TokensBytes(w, m);
  // Blocks that take equal runs of steps are far apart, and share little through L2.
  const bool apart = plan.stream_k && geometry.tiles > plan.blocks;
  const int64_t w_passes = apart && w_bytes + x_bytes > kUsableL2Bytes
                               ? geometry.token_tiles
                               : CeilDiv(geometry.token_tiles, MostSwizzleWidth(w, plan));
  const int64_t x_passes = apart && x_bytes > kUsableL2Bytes ? 1 + geometry.row_tiles / 2 : 1;
  // A narrower last tile helps only a block that takes tiles of both kinds.
  const bool mixes = geometry.tiles > plan.blocks &&
                     std::gcd(plan.blocks / plan.cluster_blocks(), geometry.token_tiles) == 1;
  const int64_t whole = mixes ? geometry.token_tiles - 1 : 0;
  const int64_t last =
      mixes ? m - whole * plan.tile_tokens : std::min<int64_t>(m, plan.tile_tokens);
  const auto mean = [&](int64_t of_last) {
    return static_cast<double>(whole * plan.tile_tokens + of_last) / static_cast<double>(whole + 1);
  };
  return {static_cast<double>(geometry.tiles), mean(last), mean(WidthFor(w, plan, last)),
          w_bytes * static_cast<double>(w_passes) + x_bytes * static_cast<double>(x_passes)};
}

// How many experts get a route, if each token has different ones at random.
double UsedExperts(const SlabMatrix& w, const Routing& routing) {
  const double missed = std::max(1 - static_cast<double>(routing.routes) / w.experts, 0.0);
  return w.experts * (1 - std::pow(missed, routing.tokens));
}

TileLoad LoadOf(const SlabMatrix& w, const Routing& routing, const TilePlan& plan,
                const TileGeometry& geometry) {
  // The middles of the normal distribution's eighths.
  constexpr std::array kDeviations = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
  const double experts = UsedExperts(w, routing);
  const double mean = static_cast<double>(routing.rows()) / experts;
  const double spread = std::sqrt(routing.limbs * std::max(mean - routing.limbs, 0.0));
  double tiles = 0;
  double widths = 0;
  for (const double deviation : kDeviations) {
    const int64_t rows = std::max<int64_t>(std::llround(mean + deviation * spread), 1);
    const int64_t count = CeilDiv(rows, plan.tile_tokens);
    tiles += static_cast<double>(count);
    widths +=
        static_cast<double>(plan.shares_weights ? RoundUp(rows, kWorkerTokens)
                                                : count * WidthFor(w, plan, CeilDiv(rows, count)));
  }
  const double token_tiles = experts * tiles / kDeviations.size();
  return {token_tiles * static_cast<double>(geometry.row_tiles),
          static_cast<double>(routing.rows()) / token_tiles, widths / tiles,
          experts * WeightBytes(w) + TokensBytes(w, routing.rows())};
}

}  // namespace

double EstimateMicroseconds(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                            const GpuLimits& limits) {
  if (plan.mainloop == Mainloop::kWarp) return EstimateWarps(w, m, plan, limits);
  const TileGeometry geometry = GeometryOf(w, m, plan);
  return EstimateWarpgroups(w, LoadOf(w, m, plan, geometry), plan, geometry.tile_steps, limits);
}

double EstimateMicroseconds(const SlabMatrix& w, const Routing& routing, const TilePlan& plan,
                            const GpuLimits& limits) {
  const TileGeometry geometry = GeometryOf(w, routing.rows(), plan);
  TileLoad load = LoadOf(w, routing, plan, geometry);
  if (plan.mainloop == Mainloop::kWarpgroup) {
    // It takes this share of the multiprocessors to keep the memory busy.
    constexpr double kLeastShare = 0.6;
    load.memory_bytes *= std::max(kLeastShare * limits.multiprocessors / load.tiles, 1.0);
    return EstimateWarpgroups(w, load, plan, geometry.tile_steps, limits);
  }
  // As one tall matrix with a single tile of tokens.
  SlabMatrix tall = w;
  tall.n = std::llround(load.tiles) * plan.tile_panels * w.layout.rows();
  TilePlan dense = plan;
  dense.grouped = false;
  dense.blocks = std::llround(load.tiles);
  return EstimateWarps(tall, std::max<int64_t>(std::llround(load.tokens), 1), dense, limits);
}

const Costs& CostsOf(const GpuLimits& limits) {
  static constexpr Costs kFitted = {
#include "kernels/cuda/plan/costs.inc"
  };
  return limits.costs != nullptr ? *limits.costs : kFitted;
}

BlockWork BusiestBlock(const TilePlan& plan, int64_t tiles, int tile_steps) {
  const double own = static_cast<double>(tiles) / static_cast<double>(plan.blocks);
  const bool splits = plan.stream_k || plan.pairing == Pairing::kSplitsInputs;
  const double steps = splits ? std::ceil(own * tile_steps) : std::ceil(own) * tile_steps;
  const bool aligned =
      !plan.stream_k || (plan.blocks % tiles == 0 && tile_steps % (plan.blocks / tiles) == 0);
  return {steps, aligned ? std::ceil(own) : 1 + (steps - 1) / tile_steps,
          std::max(1 / own + (aligned ? 0 : 1), 2.0)};
}

int DecodeInstructions(const SlabMatrix& w) {
  if (w.layout.picks_from_tables) return w.layout.splits_signs ? 10 : 14;
  if (w.layout.param_bytes == 4 && IsWeightOnlyInteger(w.scheme.preset)) {
    return w.layout.code_bits == 4 ? 9 : 4;
  }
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
  for (double part : parts) {
    for (int left = power; left > 1; left /= 2) part *= part;
    sum += part;
  }
  for (int left = power; left > 1; left /= 2) sum = std::sqrt(sum);
  return sum;
}

}  // namespace quantd::cuda
