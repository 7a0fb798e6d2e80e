#include "kernels/cuda/chain.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "formats/status.h"
#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/status.h"

namespace quantd::cuda {
namespace {

static_assert(kMaxLayerWeights <= kMostJoined && kMaxTopK <= kMostRanked);

constexpr int64_t kIndexBytes = sizeof(int32_t);
// With more, so many scores pass a sieve that it costs more than it saves.
constexpr int kMostSiftedTopK = 256;

// `gemm` is the layer's first.
bool NeedsJoin(const ChainLayer& layer, const GemmLaunch& gemm) {
  return layer.joins() && !gemm.applies_next();
}

// The rows that top-k multiplies by at a time. The short piece comes first, having no sieve.
std::vector<RowRange> RankedPieces(const ChainParams& params, int64_t m) {
  const int64_t most = TopKRangeRows(m, params.layers.back().columns);
  std::vector<RowRange> pieces;
  for (const auto& [first, count] : params.ranked_rows) {
    int64_t rows = pieces.empty() ? RoundUp((count - 1) % most + 1, kRangeMultiple) : most;
    for (int64_t done = 0; done < count; done += std::exchange(rows, most)) {
      pieces.push_back({first + done, std::min(rows, count - done)});
    }
  }
  return pieces;
}

struct Steps {
  absl::Status Run() {
    if (launch.sorts_routes) {
      ABSL_RETURN_IF_ERROR(SortRoutes());
    } else if (params.routes > 0 && !launch.gemms.front().prepares() && pdl == Pdl::kAll) {
      pdl = Pdl::kAllButFirst;  // A grouped GEMM reads its routes as it starts.
    }
    const void* x = pointers.x;
    for (size_t i = 0; i < params.layers.size(); ++i) {
      const ChainLayer& layer = params.layers[i];
      if (params.Ranks(layer)) return TopK(x);
      const bool yields_y = i + 1 == params.layers.size() && params.routes == 0;
      void* output = yields_y ? pointers.y : launch.outputs[i % 2].In(workspace.scratch);
      ABSL_RETURN_IF_ERROR(Layer(layer, x, output));
      x = output;
    }
    return params.routes > 0 ? CombineRoutes(x) : absl::OkStatus();
  }

  Launcher launcher() const { return {stream, pdl == Pdl::kAll && launch.gemms.front().has_pdl}; }
  int32_t* Indices(Part part) const { return part.In<int32_t>(workspace.scratch); }

  Routes routes() const { return {pointers.expert_ids, weights.front()->slabs.experts}; }

  absl::Status SortRoutes() {
    RouteArgs args{.routes = routes(),
                   .count = Indices(launch.counts),
                   .row_experts = Indices(launch.row_experts),
                   .row_tokens = Indices(launch.row_tokens),
                   .rows = Indices(launch.route_rows)};
    for (size_t i = 0; i < launch.gemms.size(); ++i) {
      const TilePlan& plan = launch.gemms[i].plan;
      args.lists[i] = {launch.gemms[i].routing.limbs, plan.tile_tokens,
                       plan.shares_weights ? kWorkerTokens : std::min(plan.tile_tokens, kWidthStep),
                       args.count + 1 + i, launch.tiles[i].In<ExpertTile>(workspace.scratch)};
    }
    const cudaError_t error = Route(args, launcher());
    pdl = After(pdl);
    return ToStatus(error, "sorting routes");
  }

  RoutedRows RowsOf(size_t product) const {
    if (params.routes == 0) return {};
    if (!launch.sorts_routes) return {.unsorted = routes(), .gathers = product == 0};
    return {.gathers = product == 0,
            .count = Indices(launch.counts),
            .experts = Indices(launch.row_experts),
            .tokens = Indices(launch.row_tokens),
            .of_routes = product == 0 ? Indices(launch.route_rows) : nullptr,
            .top = params.routes,
            .tile_count = Indices(launch.counts) + 1 + product,
            .tiles = launch.tiles[product].In<ExpertTile>(workspace.scratch)};
  }

  absl::Status CombineRoutes(const void* products) const {
    const CombineArgs args{
        .products = products,
        .dtype = params.out_dtype,
        .columns = static_cast<int>(params.layers.back().columns),
        .routes = routes(),
        .rows = Indices(launch.route_rows),
        .expert_weights = params.weighs_routes ? pointers.expert_weights : Strided(),
        .y = pointers.y};
    return ToStatus(Combine(args, launcher()), "adding up routes");
  }

  absl::Status Multiply(const GemmLaunch& gemm, const PackedWeight& weight,
                        const GemmPointers& tensors) {
    ABSL_RETURN_IF_ERROR(proceed(gemm.m * static_cast<double>(weight.slabs.n * gemm.params.k)));
    return Enqueue(gemm, weight, tensors,
                   {launch.gemm_scratch.In(workspace.scratch), workspace.counters},
                   std::exchange(pdl, After(pdl)), stream);
  }

  absl::Status Product(const void* x, void* y) {
    const size_t product = next++;
    return Multiply(launch.gemms[product], *weights[product],
                    {x, pointers.biases[product], y, RowsOf(product)});
  }

  absl::Status Layer(const ChainLayer& layer, const void* x, void* out) {
    if (!NeedsJoin(layer, launch.gemms[next])) return Product(x, out);
    JoinArgs join{.dtype = layer.dtype(),
                  .nonlinearity = layer.nonlinearity,
                  .m = launch.gemms.front().m,
                  .columns = static_cast<int>(layer.columns),
                  .out = out};
    BlockLayout products;
    for (size_t i = 0; i < layer.products.size(); ++i) {
      const int64_t n = layer.products[i].n;
      void* y =
          products.Add(join.m * n * SizeOf(join.dtype)).In(launch.products.In(workspace.scratch));
      ABSL_RETURN_IF_ERROR(Product(x, y));
      join.products[i] = y;
      join.widths[i] = static_cast<int>(n);
    }
    return ToStatus(Join(join, launcher()), "applying an activation");
  }

  absl::Status TopK(const void* x) {
    const PackedWeight& weight = *weights[next];
    const float* bias = pointers.biases[next];
    auto* scores = launch.scores.In<float>(workspace.scratch);
    RankArgs args{.scores = scores,
                  .dtype = params.out_dtype,
                  .m = launch.gemms.front().m,
                  .k = params.top_k,
                  .scratch = launch.rank_scratch.In<RankKey>(workspace.scratch),
                  .best = launch.best.In<RankKey>(workspace.scratch)};
    args.mask = params.mask != MaskKind::kNone ? pointers.mask : nullptr;
    args.mask_pitch = params.mask == MaskKind::kForEach ? CeilDiv(weight.slabs.n, 8) : 0;
    if (launch.sieve) {
      args.sieve =
          SieveIn(launch.sieve.In(workspace.scratch), args.m, std::ranges::max(launch.piece_rows));
    }
    const std::vector<RowRange> pieces = RankedPieces(params, launch.m);
    for (const RowRange& piece : pieces) {
      const auto [first, rows] = piece;
      const bool is_last = &piece == &pieces.back();
      const size_t size = std::ranges::find(launch.piece_rows, rows) - launch.piece_rows.begin();
      args.has_earlier = &piece != &pieces.front();
      ABSL_RETURN_IF_ERROR(Multiply(launch.gemms[next + size], weight.Rows(first, rows),
                                    {.x = x,
                                     .bias = bias != nullptr ? bias + first : nullptr,
                                     .y = scores,
                                     .sieve = args.has_earlier ? args.sieve : Sieve()}));
      args.first_column = static_cast<int>(first);
      args.columns = static_cast<int>(rows);
      if (is_last) {
        args.values = pointers.y;
        args.indices = pointers.indices;
      }
      ABSL_RETURN_IF_ERROR(ToStatus(Rank(args, launcher()), "ranking"));
    }
    return absl::OkStatus();
  }

  const ChainLaunch& launch;
  ChainWeights weights;
  const ChainParams& params;
  const ChainPointers& pointers;
  Workspace workspace;
  Pdl pdl;
  cudaStream_t stream;
  absl::FunctionRef<absl::Status(double)> proceed;
  size_t next = 0;  // Among the products.
};

// Sorting takes about 3 microseconds, and pays where routes share experts.
bool SortsRoutes(ChainWeights weights, const ChainParams& params, int64_t m) {
  if (params.routes == 0) return false;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!TakesUnsortedRoutes(*weights[i], params.layers[i].products.front())) return true;
  }
  constexpr int64_t kExpertsForEachRoute = 8;
  return m > kMostInvariantTokens ||
         (m - 1) * params.routes * kExpertsForEachRoute > weights.front()->slabs.experts;
}

void PlanRoutes(int experts, ChainLaunch& launch, BlockLayout& scratch) {
  launch.counts = scratch.Add((1 + kMostRoutedLayers) * kIndexBytes);
  for (Part* part : {&launch.row_experts, &launch.row_tokens, &launch.route_rows}) {
    *part = scratch.Add(launch.gemms.front().m * kIndexBytes);
  }
  for (size_t i = 0; i < launch.gemms.size(); ++i) {
    const GemmLaunch& gemm = launch.gemms[i];
    const int64_t tiles = MostExpertTiles(gemm.kernel_rows(), experts, gemm.plan.tile_tokens);
    launch.tiles[i] = scratch.Add(tiles * int64_t{sizeof(ExpertTile)});
  }
}

}  // namespace

int64_t MostRoutingBytes(const ChainParams& params, int64_t m) {
  constexpr int64_t kParts = 4 + kMostRoutedLayers;
  const int64_t route_bytes = 3 * kIndexBytes + 2 * kMostRoutedLayers * int64_t{sizeof(ExpertTile)};
  return params.routes > 0 ? m * params.routes * route_bytes + kParts * kBlockAlignment : 0;
}

absl::StatusOr<ChainLaunch> PlanChain(const GpuCaps& caps, ChainWeights weights,
                                      const ChainParams& params, int64_t m,
                                      std::span<const TilePlan> plans) {
  if (params.routes > 0 && params.layers.size() > kMostRoutedLayers) {
    return InvalidArgument("layers has ", params.layers.size(),
                           " entries; with experts give 1 or 2");
  }
  ChainLaunch launch{.m = static_cast<int>(m), .sorts_routes = SortsRoutes(weights, params, m)};
  const int64_t rows = m * std::max(params.routes, 1);
  BlockLayout scratch;
  int64_t gemm_bytes = 0;
  int64_t output_bytes[2] = {};
  int64_t product_bytes = 0;
  const auto plan = [&](const PackedWeight& weight, const GemmParams& product,
                        Nonlinearity next) -> absl::Status {
    const size_t index = launch.gemms.size();
    GemmSetting setting{next, params.routes, launch.sorts_routes && index == 0};
    if (params.routes > 0 && index > 0)
      setting.last_variant = launch.gemms.back().plan.compiled_tokens();
    if (index < plans.size()) setting.plan = plans[index];
    ABSL_ASSIGN_OR_RETURN(launch.gemms.emplace_back(),
                          PlanLaunch(caps, weight, product, m, setting));
    gemm_bytes = std::max(gemm_bytes, launch.gemms.back().scratch_bytes);
    return absl::OkStatus();
  };
  auto next = weights.begin();
  for (size_t i = 0; i < params.layers.size(); ++i) {
    const ChainLayer& layer = params.layers[i];
    if (params.Ranks(layer)) {
      const std::vector<RowRange> pieces = RankedPieces(params, m);
      int64_t most = 0;
      for (const auto& [first, count] : pieces) {
        if (std::ranges::count(launch.piece_rows, count) > 0) continue;
        launch.piece_rows.push_back(count);
        ABSL_RETURN_IF_ERROR(
            plan((*next)->Rows(0, count), layer.products.front(), Nonlinearity::kNone));
        most = std::max(most, count);
      }
      launch.scores = scratch.Add(m * most * SizeOf(DType::kFloat32));
      launch.best = scratch.Add(m * params.top_k * int64_t{sizeof(RankKey)});
      launch.rank_scratch = scratch.Add(RankScratchBytes(m, most));
      if (pieces.size() > 1 && m > 1 && params.top_k <= kMostSiftedTopK)
        launch.sieve = scratch.Add(SieveBytes(m, most));
      break;
    }
    BlockLayout products;
    for (const ProductParams& product : layer.products) {
      ABSL_RETURN_IF_ERROR(
          plan(**next++, product,
               layer.products.size() == 1 ? layer.nonlinearity : Nonlinearity::kNone));
      products.Add(rows * product.n * SizeOf(layer.dtype()));
    }
    if (NeedsJoin(layer, launch.gemms.back())) {
      product_bytes = std::max(product_bytes, products.size_bytes());
    }
    if (i + 1 == params.layers.size() && params.routes == 0) break;
    output_bytes[i % 2] =
        std::max(output_bytes[i % 2], rows * layer.columns * SizeOf(layer.dtype()));
  }
  if (launch.sorts_routes) PlanRoutes(weights.front()->slabs.experts, launch, scratch);
  launch.gemm_scratch = scratch.Add(gemm_bytes);
  launch.outputs[0] = scratch.Add(output_bytes[0]);
  launch.outputs[1] = scratch.Add(output_bytes[1]);
  launch.products = scratch.Add(product_bytes);
  launch.scratch_bytes = scratch.size_bytes();
  return launch;
}

absl::Status Enqueue(const ChainLaunch& launch, ChainWeights weights, const ChainParams& params,
                     const ChainPointers& pointers, Workspace workspace, Pdl pdl,
                     cudaStream_t stream, absl::FunctionRef<absl::Status(double)> proceed) {
  return Steps{launch, weights, params, pointers, workspace, pdl, stream, proceed}.Run();
}

}  // namespace quantd::cuda
