#include "kernels/chain_call.h"

#include <algorithm>
#include <utility>

#include "formats/status.h"
#include "kernels/kernel_table.h"

namespace quantd {
namespace {

absl::StatusOr<ChainLayer> PlanLayer(const LayerOptions& options, const Tensor& input) {
  const std::vector<const Quantized*>& matrices = options.matrices;
  if (matrices.empty() || matrices.size() > kMaxLayerWeights) {
    return InvalidArgument("weights has ", matrices.size(), " entries; give 1 to ",
                           kMaxLayerWeights);
  }
  int64_t rows = 0;
  for (const Quantized* matrix : matrices) rows += matrix->n;
  if (rows > kMaxRows) {
    return InvalidArgument("weights have ", rows, " rows in all; use at most ", kMaxRows);
  }
  const bool gated = options.activation == Activation::kGatedSilu;
  if (gated && rows % 2 != 0) {
    return InvalidArgument("activation is gated SiLU, but the weights have ", rows,
                           " rows in all; give a gate and an up projection of one height");
  }
  GemmOptions unbiased = options.options;
  std::optional<Tensor> bias = std::exchange(unbiased.bias, std::nullopt);
  if (bias) {
    ABSL_ASSIGN_OR_RETURN(bias, PlanBias(*bias, rows));
  }

  ChainLayer layer{.activation = options.activation, .columns = gated ? rows / 2 : rows};
  int64_t first = 0;
  for (const Quantized* matrix : matrices) {
    absl::StatusOr<GemmCall> call = PlanGemm(*matrix, input, unbiased);
    if (!call.ok()) {
      return Prefixed(
          matrices.size() > 1 ? absl::StrCat("weights[", layer.products.size(), "]: ") : "",
          call.status());
    }
    if (bias) call->bias = bias->Rows(first, matrix->n);
    first += matrix->n;
    layer.products.push_back({matrix, *std::move(call)});
  }
  return layer;
}

absl::Status PlanTopK(int64_t top_k, ChainCall& call) {
  const ChainLayer& last = call.layers.back();
  if (last.joins()) {
    return InvalidArgument("top_k is ", top_k, ", but the last layer has ",
                           last.products.size() > 1 ? "several weights" : "an activation",
                           "; rank the product with one weight, as it is");
  }
  const int64_t n = last.products.front().matrix->n;
  if (top_k < 0 || top_k > std::min<int64_t>(n, kMaxTopK)) {
    return InvalidArgument("top_k is ", top_k, ", and the weight has ", n, " rows; use 1 to ",
                           std::min<int64_t>(n, kMaxTopK));
  }
  call.top_k = static_cast<int>(top_k);
  call.y_shape.back() = top_k;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ChainCall> PlanChain(std::span<const LayerOptions> layers, const Tensor& x,
                                    int64_t top_k) {
  if (layers.empty() || layers.size() > kMaxLayers) {
    return InvalidArgument("layers has ", layers.size(), " entries; give 1 to ", kMaxLayers);
  }
  ChainCall call{.y_shape = x.shape()};
  call.layers.reserve(layers.size());
  Tensor input;
  for (size_t i = 0; i < layers.size(); ++i) {
    absl::StatusOr<ChainLayer> layer = PlanLayer(layers[i], i == 0 ? x : input);
    if (!layer.ok()) {
      return Prefixed(layers.size() > 1 ? absl::StrCat("layers[", i, "]: ") : "", layer.status());
    }
    call.y_shape.back() = layer->columns;
    ABSL_RETURN_IF_ERROR(Prefixed("y.", ByteSize(layer->dtype(), call.y_shape).status()));
    if (i + 1 < layers.size()) input = Tensor::Placeholder(layer->dtype(), call.y_shape);
    call.layers.push_back(*std::move(layer));
  }
  if (top_k != 0) {
    ABSL_RETURN_IF_ERROR(PlanTopK(top_k, call));
  }
  return call;
}

int64_t TopKRangeRows(const GemmCall& call) {
  constexpr int64_t kScoreBytes = int64_t{256} << 20;
  constexpr int64_t kMultiple = 256;
  // Ranges decide how sums are split, so few rows of x must all get the same ones.
  const int64_t tokens = std::max<int64_t>(call.m(), kMostInvariantTokens);
  const int64_t rows = kScoreBytes / (tokens * SizeOf(call.out_dtype)) / kMultiple * kMultiple;
  return std::min(std::max(rows, kMultiple), call.y_shape.back());
}

}  // namespace quantd
