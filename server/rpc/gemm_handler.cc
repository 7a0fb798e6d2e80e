// The handlers of Gemm, in all its forms, and of Moe.

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "formats/status.h"
#include "server/rpc/handlers.h"
#include "wire/wire.h"

namespace quantd::rpc {
namespace {

absl::StatusOr<std::optional<InputScaling>> ReadScaling(v1::InputScaling scaling) {
  switch (scaling) {
    case v1::INPUT_SCALING_UNSPECIFIED:
      return std::nullopt;
    case v1::INPUT_SCALING_PER_TOKEN:
      return InputScaling::kPerToken;
    case v1::INPUT_SCALING_PER_TENSOR:
      return InputScaling::kPerTensor;
    case v1::INPUT_SCALING_COMPRESSED_TENSORS:
      return InputScaling::kCompressedTensors;
    case v1::INPUT_SCALING_TORCHAO:
      return InputScaling::kTorchao;
    default:
      return wire::UnknownEnum("input_scaling", scaling, *v1::InputScaling_descriptor());
  }
}

absl::StatusOr<GemmOptions> ReadOptions(Exchange& call, const v1::GemmRequest& request) {
  GemmOptions options;
  if (request.has_bias()) {
    ABSL_ASSIGN_OR_RETURN(options.bias, call.Read(request.bias(), "bias"));
  }
  ABSL_ASSIGN_OR_RETURN(options.out_dtype, wire::FromProto(request.out_dtype(), "out_dtype"));
  if (request.has_input_scale()) options.input_scale = request.input_scale();
  if (request.has_out_scale()) options.out_scale = request.out_scale();
  ABSL_ASSIGN_OR_RETURN(options.input_scaling, ReadScaling(request.input_scaling()));
  return options;
}

absl::StatusOr<Nonlinearity> ReadActivation(v1::Activation activation) {
  switch (activation) {
    case v1::ACTIVATION_UNSPECIFIED:
      return Nonlinearity::kNone;
    case v1::ACTIVATION_RELU:
      return Nonlinearity::kRelu;
    case v1::ACTIVATION_GELU:
      return Nonlinearity::kGelu;
    case v1::ACTIVATION_SILU:
      return Nonlinearity::kSilu;
    case v1::ACTIVATION_GATED_SILU:
      return Nonlinearity::kGatedSilu;
    case v1::ACTIVATION_GATED_GELU:
      return Nonlinearity::kGatedGelu;
    case v1::ACTIVATION_GATED_GELU_TANH:
      return Nonlinearity::kGatedGeluTanh;
    case v1::ACTIVATION_SQUARED_RELU:
      return Nonlinearity::kSquaredRelu;
    case v1::ACTIVATION_CLAMPED_SWIGLU:
      return Nonlinearity::kClampedSwiglu;
    default:
      return wire::UnknownEnum("activation", activation, *v1::Activation_descriptor());
  }
}

absl::Status ReadLayer(Exchange& call, const v1::Layer& message, engine::Layer& layer) {
  for (const v1::WeightRef& weight : message.weights()) {
    ABSL_ASSIGN_OR_RETURN(layer.weights.emplace_back(), ReadKey(weight, "weights has one that"));
  }
  if (message.has_bias()) {
    ABSL_ASSIGN_OR_RETURN(layer.options.bias, call.Read(message.bias(), "bias"));
  }
  ABSL_ASSIGN_OR_RETURN(layer.nonlinearity, ReadActivation(message.activation()));
  return absl::OkStatus();
}

// What `options` say of the input goes to the first layer, and of the output to the last.
absl::StatusOr<std::vector<engine::Layer>> ReadLayers(Exchange& call, const v1::Chain& chain,
                                                      const GemmOptions& options) {
  if (chain.layers().empty() || chain.layers_size() > kMaxLayers) {
    return InvalidArgument("chain.layers has ", chain.layers_size(), " entries; give 1 to ",
                           kMaxLayers);
  }
  if (options.bias) return InvalidArgument("bias is set beside chain; move it into a layer");
  std::vector<engine::Layer> layers(chain.layers_size());
  for (int i = 0; i < chain.layers_size(); ++i) {
    const absl::Status status = ReadLayer(call, chain.layers(i), layers[i]);
    if (!status.ok()) return Prefixed(absl::StrCat("chain.layers[", i, "]."), status);
  }
  layers.front().options.input_scale = options.input_scale;
  layers.front().options.input_scaling = options.input_scaling;
  layers.back().options.out_dtype = options.out_dtype;
  layers.back().options.out_scale = options.out_scale;
  return layers;
}

absl::StatusOr<Pending> BeginProduct(Exchange& call, const v1::GemmRequest& request,
                                     const Tensor& x, const GemmOptions& options) {
  engine::Engine& engine = call.engine();
  const int top_k = request.top_k();
  RowOptions rows;
  if (request.has_expert_ids()) {
    ABSL_ASSIGN_OR_RETURN(rows.expert_ids, call.Read(request.expert_ids(), "expert_ids"));
  }
  if (request.has_mask()) {
    ABSL_ASSIGN_OR_RETURN(rows.mask, call.ReadBits(request.mask(), "mask"));
  }
  if (request.has_weight()) {
    ABSL_ASSIGN_OR_RETURN(const engine::WeightKey key, ReadKey(request.weight()));
    const engine::Layer layer{.weights = {key}, .options = options};
    return engine.BeginChain({&layer, 1}, x, top_k, call, rows);
  }
  if (request.has_chain()) {
    ABSL_ASSIGN_OR_RETURN(const auto layers, ReadLayers(call, request.chain(), options));
    return engine.BeginChain(layers, x, top_k, call, rows);
  }
  if (!request.has_quantized()) {
    return InvalidArgument("matrix is not set; set one of quantized, weight and chain");
  }
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, call.Read(request.quantized(), "quantized"));
  return std::make_unique<engine::PendingChain>(
      [=, &call] { return call.engine().Chain(matrix, x, options, top_k, call, rows); });
}

absl::StatusOr<std::array<engine::Layer, 2>> ReadLayers(const v1::MoeRequest& request) {
  std::array<engine::Layer, 2> layers;
  auto& [up, down] = layers;
  ABSL_ASSIGN_OR_RETURN(up.weights.emplace_back(), ReadKey(request.up(), "up"));
  ABSL_ASSIGN_OR_RETURN(down.weights.emplace_back(), ReadKey(request.down(), "down"));
  ABSL_ASSIGN_OR_RETURN(up.nonlinearity, ReadActivation(request.activation()));
  if (up.nonlinearity == Nonlinearity::kNone) up.nonlinearity = Nonlinearity::kGatedSilu;
  ABSL_ASSIGN_OR_RETURN(up.options.input_scaling, ReadScaling(request.input_scaling()));
  down.options = up.options;
  ABSL_ASSIGN_OR_RETURN(down.options.out_dtype, wire::FromProto(request.out_dtype(), "out_dtype"));
  return layers;
}

// Lets go of the weights before the result is copied anywhere.
absl::StatusOr<ChainResult> ResultOf(Pending& pending) {
  return Pending(std::move(pending))->Finish();
}

}  // namespace

absl::StatusOr<Pending> Begin(Exchange& call, const v1::MoeRequest& request) {
  ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery(), !request.x().floats().empty()));
  if (!request.has_x()) return InvalidArgument("x is not set; give the tokens, [..., H]");
  if (!request.has_expert_ids() || !request.has_expert_weights()) {
    return InvalidArgument(request.has_expert_ids() ? "expert_weights" : "expert_ids",
                           " is not set; give one for each route, [..., top]");
  }
  ABSL_ASSIGN_OR_RETURN(const auto layers, ReadLayers(request));
  ABSL_ASSIGN_OR_RETURN(const Tensor x, call.Read(request.x(), "x"));
  RowOptions rows;
  ABSL_ASSIGN_OR_RETURN(rows.expert_ids, call.Read(request.expert_ids(), "expert_ids"));
  ABSL_ASSIGN_OR_RETURN(rows.expert_weights, call.Read(request.expert_weights(), "expert_weights"));
  return call.engine().BeginChain(layers, x, /*top_k=*/0, call, rows);
}

absl::StatusOr<Pending> Begin(Exchange& call, const v1::GemmRequest& request) {
  ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery(), !request.x().floats().empty()));
  if (!request.has_x()) return InvalidArgument("x is not set; give the activations, [..., K]");
  ABSL_ASSIGN_OR_RETURN(const Tensor x, call.Read(request.x(), "x"));
  ABSL_ASSIGN_OR_RETURN(const GemmOptions options, ReadOptions(call, request));
  return BeginProduct(call, request, x, options);
}

absl::Status Finish(Exchange& call, Pending pending, v1::Tensor& y) {
  ABSL_ASSIGN_OR_RETURN(const ChainResult result, ResultOf(pending));
  return call.Write(result.y, y);
}

absl::Status Finish(Exchange& call, Pending pending, const v1::GemmRequest& request,
                    v1::GemmResponse& reply) {
  ABSL_ASSIGN_OR_RETURN(const ChainResult result, ResultOf(pending));
  ABSL_RETURN_IF_ERROR(call.Write(result.y, *reply.mutable_y()));
  if (!result.indices) return absl::OkStatus();
  // Unless floats were demanded, indices that a float may not hold go as bytes.
  const std::span indices(result.indices->data<int64_t>(), result.indices->size());
  if (!request.x().floats().empty() &&
      std::ranges::any_of(indices, [](int64_t i) { return i > wire::kMaxExactInteger; })) {
    ABSL_RETURN_IF_ERROR(call.SetDelivery(request.delivery()));
  }
  return call.Write(*result.indices, *reply.mutable_indices());
}

absl::Status Handle(Exchange& call, const v1::GemmRequest& request, v1::GemmResponse& reply) {
  ABSL_ASSIGN_OR_RETURN(Pending pending, Begin(call, request));
  return Finish(call, std::move(pending), request, reply);
}

absl::Status Handle(Exchange& call, const v1::MoeRequest& request, v1::MoeResponse& reply) {
  ABSL_ASSIGN_OR_RETURN(Pending pending, Begin(call, request));
  return Finish(call, std::move(pending), *reply.mutable_y());
}

}  // namespace quantd::rpc
