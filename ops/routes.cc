#include "ops/routes.h"

#include <utility>

#include "formats/experts.h"
#include "formats/status.h"

namespace quantd {
namespace {

bool IsMoe(size_t layers, const RowOptions& rows) { return rows.expert_weights && layers == 2; }

// MakeGemmParams would speak of an x that the caller never gave.
absl::Status CheckDownFits(const LayerOptions& first, const Quantized& down) {
  const Quantized& up = *first.matrices.front();
  const bool gated = IsGated(first.nonlinearity);
  if (up.n == (gated ? 2 : 1) * down.k) return absl::OkStatus();
  return InvalidArgument("up is ", ShapeText(ShapeOf(up)), " and down is ",
                         ShapeText(ShapeOf(down)), ", but under ", gated ? "a gated" : "this",
                         " activation up needs ", gated ? "two rows" : "one row",
                         " for each input of down; correct the weights or the activation");
}

// The number of routes of a row. `leading` is the shape of x without its last extent.
absl::StatusOr<int> CountRoutes(const RowOptions& rows, Shape leading) {
  const Tensor& ids = *rows.expert_ids;
  const bool is_integer = ids.dtype() == DType::kInt32 || ids.dtype() == DType::kInt64;
  if (!rows.expert_weights) {
    if (is_integer && ids.shape() == leading) return 1;
    return InvalidArgument("expert_ids is ", ids.Describe(), "; use int32 or int64 ",
                           ShapeText(leading), ", with an id for each row of x");
  }
  const std::string rows_text = ShapeText(leading);
  const int64_t routes = ids.rank() > 0 ? ids.shape().back() : 0;
  leading.push_back(routes);
  if (!is_integer || ids.shape() != leading || routes < 1 || routes > kMaxRoutes) {
    return InvalidArgument(
        "expert_ids is ", ids.Describe(), ", but the tokens of x are ", rows_text,
        "; use int32 or int64 with those extents, and a last one of 1 to ", kMaxRoutes, " routes");
  }
  const Tensor& weights = *rows.expert_weights;
  if (!IsWideFloat(weights.dtype()) || weights.shape() != leading) {
    return InvalidArgument("expert_weights is ", weights.Describe(),
                           "; use float16, bfloat16 or float32 ", ShapeText(leading),
                           ", the shape of expert_ids");
  }
  return static_cast<int>(routes);
}

// Each id is read once, since its owner may change it meanwhile.
absl::StatusOr<Tensor> CopyIds(const Tensor& ids, int64_t experts, const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(const Tensor own, ids.Clone());
  ABSL_ASSIGN_OR_RETURN(Tensor narrow, Tensor::Zeros(DType::kInt32, shape));
  for (int64_t i = 0; i < own.size(); ++i) {
    const int64_t id = ExpertIdAt(own, i);
    if (id < -1 || id >= experts) {
      return InvalidArgument("expert_ids", PositionText(own.shape(), i), " is ", id,
                             ", but the weight has ", experts, " experts; use 0 to ", experts - 1,
                             ", or -1 for none");
    }
    narrow.mutable_data<int32_t>()[i] = static_cast<int32_t>(id);
  }
  return narrow;
}

}  // namespace

std::string LayerPrefix(size_t layer, size_t count, const RowOptions& rows) {
  if (IsMoe(count, rows)) return layer == 0 ? "up: " : "down: ";
  return count > 1 ? absl::StrCat("layers[", layer, "]: ") : "";
}

absl::Status CheckRoutable(std::span<const LayerOptions> layers, int64_t top_k,
                           const RowOptions& rows) {
  const bool routed = rows.expert_ids.has_value();
  if (routed && top_k != 0) {
    return InvalidArgument("top_k is ", top_k, " beside expert_ids; leave out one of the two");
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto refuse = [&](const auto&... parts) {
      return InvalidArgument(LayerPrefix(i, layers.size(), rows), parts...);
    };
    if (routed && layers[i].matrices.size() != 1) {
      return refuse("weights has ", layers[i].matrices.size(),
                    " entries, but with expert_ids a layer has one; join them into one weight");
    }
    for (const Quantized* matrix : layers[i].matrices) {
      if (routed != (matrix->experts > 0)) {
        return refuse("expert_ids is ", routed ? "set" : "not set", ", but the weight is ",
                      ShapeText(ShapeOf(*matrix)),
                      routed ? "; use a weight [E, N, K] with an axis of experts"
                             : "; give the expert of each row of x");
      }
      if (const int64_t first = routed ? layers.front().matrices.front()->experts : 0;
          matrix->experts != first) {
        return refuse("the weight has ", matrix->experts, " experts, but the first has ", first,
                      "; use weights of one layer");
      }
    }
  }
  return routed && IsMoe(layers.size(), rows)
             ? CheckDownFits(layers.front(), *layers.back().matrices.front())
             : absl::OkStatus();
}

absl::Status AddRoutes(const RowOptions& rows, ChainCall& call) {
  ChainParams& params = call.params;
  ABSL_ASSIGN_OR_RETURN(params.routes,
                        CountRoutes(rows, {call.y_shape.begin(), call.y_shape.end() - 1}));
  params.weighs_routes = rows.expert_weights.has_value();
  const Shape shape = {call.m(), params.routes};
  if (call.m() * params.routes > kMaxRows) {
    return InvalidArgument("expert_ids is ", rows.expert_ids->Describe(),
                           ", but a call takes at most ", kMaxRows, " routes; split it");
  }
  if (rows.are_elsewhere) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(call.expert_ids,
                        CopyIds(*rows.expert_ids, call.products.front().matrix->experts, shape));
  if (!rows.expert_weights) return absl::OkStatus();
  const Tensor weights = rows.expert_weights->Reshaped(shape);
  ABSL_ASSIGN_OR_RETURN(call.expert_weights, weights.dtype() == DType::kFloat32
                                                 ? weights.Clone()
                                                 : weights.Cast(DType::kFloat32));
  return absl::OkStatus();
}

}  // namespace quantd
