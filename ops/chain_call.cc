#include "ops/chain_call.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "formats/status.h"
#include "ops/mask.h"
#include "ops/routes.h"

namespace quantd {
namespace {

// Adds its products to `call`, whose y_shape is still that of the layer's input.
absl::StatusOr<ChainLayer> MakeLayer(const LayerOptions& options, DType input, ChainCall& call) {
  const std::span<const Quantized* const> matrices = options.matrices;
  if (matrices.empty() || matrices.size() > kMaxLayerWeights) {
    return InvalidArgument("weights has ", matrices.size(), " entries; give 1 to ",
                           kMaxLayerWeights);
  }
  int64_t rows = 0;
  for (const Quantized* matrix : matrices) rows += matrix->n;
  if (rows > kMaxRows) {
    return InvalidArgument("weights have ", rows, " rows in all; use at most ", kMaxRows);
  }
  const bool gated = IsGated(options.nonlinearity);
  if (gated && rows % 2 != 0) {
    return InvalidArgument("activation is gated, but the weights have ", rows,
                           " rows in all; give a gate and an up projection of one height");
  }
  std::optional<Tensor> bias;
  if (options.options.bias) {
    ABSL_ASSIGN_OR_RETURN(bias, WidenBias(*options.options.bias, matrices.front()->experts, rows));
  }

  ChainLayer layer{.nonlinearity = options.nonlinearity, .columns = gated ? rows / 2 : rows};
  int64_t first = 0;
  for (const Quantized* matrix : matrices) {
    const absl::StatusOr<GemmParams> params =
        MakeGemmParams(*matrix, input, call.y_shape, options.options);
    if (!params.ok()) {
      return Prefixed(
          matrices.size() > 1 ? absl::StrCat("weights[", layer.products.size(), "]: ") : "",
          params.status());
    }
    layer.products.push_back({*params, bias.has_value()});
    call.products.push_back({matrix});
    if (bias)
      call.products.back().bias = matrices.size() == 1 ? *bias : bias->Rows(first, matrix->n);
    first += matrix->n;
  }
  return layer;
}

absl::Status AddTopK(int64_t top_k, const RowOptions& rows, ChainCall& call) {
  ChainLayer& last = call.params.layers.back();
  if (last.joins()) {
    return InvalidArgument("top_k is ", top_k, ", but the last layer has ",
                           last.products.size() > 1 ? "several weights" : "an activation",
                           "; rank the product with one weight, as it is");
  }
  ABSL_RETURN_IF_ERROR(CheckTopK(top_k));
  last.products.front().out_dtype = DType::kFloat32;
  call.params.top_k = static_cast<int>(top_k);
  call.params.ranked_rows = {{0, last.columns}};
  call.y_shape.back() = top_k;
  return rows.mask ? AddMask(rows, call) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<ChainCall> MakeChainCall(std::span<const LayerOptions> layers, const Tensor& x,
                                        int64_t top_k, const RowOptions& rows) {
  if (layers.empty() || layers.size() > kMaxLayers) {
    return InvalidArgument("layers has ", layers.size(), " entries; give 1 to ", kMaxLayers);
  }
  ABSL_RETURN_IF_ERROR(CheckRoutable(layers, top_k, rows));
  if (rows.mask && top_k == 0) {
    return InvalidArgument("mask is set without top_k; leave it out, or ask for the best rows");
  }
  ChainCall call{.x = x, .y_shape = x.shape()};
  ChainParams& params = call.params;
  params.layers.reserve(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    absl::StatusOr<ChainLayer> layer =
        MakeLayer(layers[i], i == 0 ? x.dtype() : params.out_dtype, call);
    if (!layer.ok()) return Prefixed(LayerPrefix(i, layers.size(), rows), layer.status());
    call.y_shape.back() = layer->columns;
    params.out_dtype = layer->dtype();
    ABSL_RETURN_IF_ERROR(Prefixed("y.", ByteSize(params.out_dtype, call.y_shape).status()));
    params.layers.push_back(*std::move(layer));
  }
  if (x.rank() != 2) call.x = x.Reshaped({x.size() / x.shape().back(), x.shape().back()});
  if (top_k != 0) {
    ABSL_RETURN_IF_ERROR(AddTopK(top_k, rows, call));
  }
  if (rows.expert_ids) {
    ABSL_RETURN_IF_ERROR(AddRoutes(rows, call));
  }
  return call;
}

absl::StatusOr<Tensor> WidenBias(const Tensor& bias, int64_t experts, int64_t n) {
  if (experts == 0) return WidenBias(bias, n);
  const Shape shape = {experts, n};
  if (!IsWideFloat(bias.dtype()) || bias.shape() != shape) {
    return InvalidArgument("bias is ", bias.Describe(), ", but the weight has ", experts,
                           " experts of ", n, " rows; use float16, bfloat16 or float32 ",
                           ShapeText(shape));
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor wide, WidenBias(bias.Reshaped({bias.size()}), bias.size()));
  return wide.Reshaped(shape);
}

absl::Status CheckTopK(int64_t top_k) {
  if (top_k >= 1 && top_k <= kMaxTopK) return absl::OkStatus();
  return InvalidArgument("top_k is ", top_k, "; use 1 to ", kMaxTopK);
}

bool ChainParams::RowsAreIndependent() const {
  return std::ranges::none_of(layers, [](const ChainLayer& layer) {
    return std::ranges::any_of(layer.products, [](const ProductParams& product) {
      return product.activations.scaling == InputScaling::kPerTensor;
    });
  });
}

double ChainParams::RowWork() const {
  double work = 0;
  for (const ChainLayer& layer : layers) {
    for (const ProductParams& product : layer.products) {
      work += static_cast<double>(product.n * product.k);
    }
  }
  return work * Passes();
}

bool DifferInRowsAlone(const ChainCall& a, const ChainCall& b) {
  // A member that is added to these structs breaks the bindings, and so cannot be overlooked.
  const auto& [params, x, products, y_shape, expert_ids, expert_weights, mask] = a;
  const auto same = [](const ChainProduct& first, const ChainProduct& second) {
    const auto& [matrix, bias] = first;
    return matrix == second.matrix &&
           (!bias || !second.bias ||
            std::memcmp(bias->data(), second.bias->data(), bias->size_bytes()) == 0);
  };
  return params == b.params && !mask && params.RowsAreIndependent() &&
         std::ranges::equal(products, b.products, same);
}

ChainCall ChainOf(const GemmCall& call, const Quantized* matrix) {
  const ChainLayer layer{.products = {{call, call.bias.has_value()}}, .columns = call.n};
  return {.params = {.layers = {layer}, .out_dtype = call.out_dtype},
          .x = call.x,
          .products = {{matrix, call.bias}},
          .y_shape = call.y_shape};
}

int64_t TopKRangeRows(int64_t m, int64_t n) {
  constexpr int64_t kScoreBytes = int64_t{256} << 20;
  // Ranges decide how sums are split, so few rows of x must all get the same ones.
  const int64_t tokens = std::max<int64_t>(m, kMostInvariantTokens);
  const int64_t rows =
      kScoreBytes / (tokens * SizeOf(DType::kFloat32)) / kRangeMultiple * kRangeMultiple;
  return std::min(std::max(rows, kRangeMultiple), n);
}

}  // namespace quantd
