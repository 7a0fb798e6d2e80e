#include "kernels/cuda/chain.h"

#include <algorithm>
#include <utility>

#include "formats/status.h"
#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/status.h"

namespace quantd::cuda {
namespace {

static_assert(kMaxLayerWeights <= kMostJoined && kMaxTopK <= kMostRanked);

// The other nonlinearities are too much code to unroll into every kernel's epilogue.
bool RectifiesInEpilogue(const ChainLayer& layer) {
  return layer.products.size() == 1 && layer.nonlinearity == Nonlinearity::kRelu;
}

bool NeedsJoin(const ChainLayer& layer) { return layer.joins() && !RectifiesInEpilogue(layer); }

struct Steps {
  absl::Status Run() {
    const void* x = pointers.x;
    for (size_t i = 0; i + 1 < params.layers.size(); ++i) {
      void* output = launch.outputs[i % 2].In(workspace.scratch);
      ABSL_RETURN_IF_ERROR(Layer(params.layers[i], x, output));
      x = output;
    }
    const ChainLayer& last = params.layers.back();
    return params.Ranks(last) ? TopK(x) : Layer(last, x, pointers.y);
  }

  Launcher launcher() const { return {stream, pdl != Pdl::kNone && launch.gemms.front().has_pdl}; }

  absl::Status Multiply(const GemmLaunch& gemm, const PackedWeight& weight,
                        const GemmPointers& tensors) {
    ABSL_RETURN_IF_ERROR(proceed(gemm.m * static_cast<double>(weight.slabs.n * gemm.params.k)));
    return Enqueue(gemm, weight, tensors,
                   {launch.gemm_scratch.In(workspace.scratch), workspace.counters},
                   std::exchange(pdl, After(pdl)), stream);
  }

  absl::Status Layer(const ChainLayer& layer, const void* x, void* out) {
    if (!NeedsJoin(layer)) {
      const size_t product = next++;
      return Multiply(launch.gemms[product], *weights[product], {x, pointers.biases[product], out});
    }
    JoinArgs join{.dtype = layer.dtype(),
                  .nonlinearity = layer.nonlinearity,
                  .m = launch.gemms.front().m,
                  .columns = static_cast<int>(layer.columns),
                  .out = out};
    BlockLayout products;
    for (size_t i = 0; i < layer.products.size(); ++i, ++next) {
      const int64_t n = layer.products[i].n;
      void* y =
          products.Add(join.m * n * SizeOf(join.dtype)).In(launch.products.In(workspace.scratch));
      ABSL_RETURN_IF_ERROR(
          Multiply(launch.gemms[next], *weights[next], {x, pointers.biases[next], y}));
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
    const int64_t n = weight.slabs.n;
    const int64_t range_rows = TopKRangeRows(args.m, n);
    for (int64_t first = 0; first < n; first += range_rows) {
      const int64_t rows = std::min(range_rows, n - first);
      const bool is_last = first + rows == n;
      ABSL_RETURN_IF_ERROR(Multiply(is_last ? launch.gemms.back() : launch.gemms[next],
                                    weight.Rows(first, rows),
                                    {x, bias != nullptr ? bias + first : nullptr, scores}));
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

}  // namespace

absl::StatusOr<ChainLaunch> PlanChain(const GpuCaps& caps, ChainWeights weights,
                                      const ChainParams& params, int64_t m) {
  ChainLaunch launch;
  BlockLayout scratch;
  int64_t gemm_bytes = 0;
  int64_t output_bytes[2] = {};
  int64_t product_bytes = 0;
  const auto plan = [&](const PackedWeight& weight, const GemmParams& product) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(launch.gemms.emplace_back(), PlanLaunch(caps, weight, product, m));
    gemm_bytes = std::max(gemm_bytes, launch.gemms.back().scratch_bytes);
    return absl::OkStatus();
  };
  auto next = weights.begin();
  for (size_t i = 0; i < params.layers.size(); ++i) {
    const ChainLayer& layer = params.layers[i];
    if (params.Ranks(layer)) {
      const int64_t rows = TopKRangeRows(m, layer.columns);
      for (const int64_t count : {rows, (layer.columns - 1) % rows + 1}) {
        ABSL_RETURN_IF_ERROR(plan((*next)->Rows(0, count), layer.products.front()));
      }
      launch.scores = scratch.Add(m * rows * SizeOf(DType::kFloat32));
      launch.best = scratch.Add(m * params.top_k * int64_t{sizeof(RankKey)});
      launch.rank_scratch = scratch.Add(RankScratchBytes(m, rows));
      break;
    }
    BlockLayout products;
    for (const ProductParams& product : layer.products) {
      ABSL_RETURN_IF_ERROR(plan(**next++, product));
      launch.gemms.back().rectifies = RectifiesInEpilogue(layer);
      products.Add(m * product.n * SizeOf(layer.dtype()));
    }
    if (NeedsJoin(layer)) product_bytes = std::max(product_bytes, products.size_bytes());
    if (i + 1 == params.layers.size()) break;
    output_bytes[i % 2] = std::max(output_bytes[i % 2], m * layer.columns * SizeOf(layer.dtype()));
  }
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
