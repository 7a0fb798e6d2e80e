// Client's calls that multiply.

#include <utility>

#include "client/cpp/client.h"
#include "client/cpp/operation.h"
#include "client/cpp/requests.h"
#include "formats/status.h"
#include "wire/stack_arena.h"
#include "wire/wire.h"

namespace quantd::client {
namespace {

// Both enums have the numbers of the proto's.
static_assert(static_cast<int>(InputScaling::kTorchao) == v1::INPUT_SCALING_TORCHAO &&
              static_cast<int>(Activation::kClampedSwiglu) == v1::ACTIVATION_CLAMPED_SWIGLU);
v1::InputScaling OnWire(InputScaling scaling) { return static_cast<v1::InputScaling>(scaling); }
v1::Activation OnWire(Activation activation) { return static_cast<v1::Activation>(activation); }

// All of a Gemm but its matrix.
absl::Status SendGemm(Operation& operation, const Tensor& x, const GemmOptions& options,
                      v1::GemmRequest& request) {
  operation.DeliverTo(options.out);
  if (options.out_dtype) request.set_out_dtype(wire::ToProto(*options.out_dtype));
  if (options.input_scale) request.set_input_scale(*options.input_scale);
  if (options.out_scale) request.set_out_scale(*options.out_scale);
  request.set_input_scaling(OnWire(options.input_scaling));
  if (options.bias) {
    ABSL_RETURN_IF_ERROR(operation.Send(*options.bias, *request.mutable_bias()));
  }
  if (options.expert_ids) {
    ABSL_RETURN_IF_ERROR(operation.connection().CheckKnows("expert_ids"));
    ABSL_RETURN_IF_ERROR(operation.Send(*options.expert_ids, *request.mutable_expert_ids()));
  }
  if (options.mask) {
    ABSL_RETURN_IF_ERROR(operation.connection().CheckKnows("mask"));
    ABSL_RETURN_IF_ERROR(operation.Send(*options.mask, *request.mutable_mask()));
  }
  return operation.Send(x, *request.mutable_x());
}

absl::Status SendLayer(Operation& operation, const Layer& layer, v1::Layer& message) {
  for (const WeightRef& weight : layer.weights) *message.add_weights() = ToProto(weight);
  message.set_activation(OnWire(layer.activation));
  return layer.bias ? operation.Send(*layer.bias, *message.mutable_bias()) : absl::OkStatus();
}

absl::StatusOr<TensorReply> Multiply(Operation& operation, v1::StreamGemmRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.CallGemm(request));
  return operation.ReceiveResult(reply->y(), reply->run());
}

// `request` has its matrix.
absl::StatusOr<TopKReply> Rank(Operation& operation, const Tensor& x, int k,
                               const GemmOptions& options, v1::StreamGemmRequest& request) {
  if (k < 1) return InvalidArgument("k is ", k, "; use at least 1");
  if (options.out) return InvalidArgument("out is set, but TopK has two results; leave it out");
  request.mutable_gemm()->set_top_k(k);
  ABSL_RETURN_IF_ERROR(SendGemm(operation, x, options, *request.mutable_gemm()));
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.CallGemm(request));
  ABSL_ASSIGN_OR_RETURN(Tensor values, operation.Receive(reply->y()));
  ABSL_ASSIGN_OR_RETURN(Tensor indices, operation.Receive(reply->indices()));
  return TopKReply{std::move(values), std::move(indices), operation.Describe(reply->run())};
}

}  // namespace

absl::StatusOr<TensorReply> Client::Gemm(const Tensor& x, const Matrix& matrix,
                                         const GemmOptions& options) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<TensorReply> {
    wire::StackArena arena;
    auto& request = arena.Make<v1::StreamGemmRequest>();
    ABSL_RETURN_IF_ERROR(SendGemm(op, x, options, *request.mutable_gemm()));
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, *request.mutable_gemm()));
    return Multiply(op, request);
  });
}

absl::StatusOr<TensorReply> Client::Chain(const Tensor& x, const std::vector<Layer>& layers,
                                          const GemmOptions& options) const {
  const bool has_weight = !layers.empty() && !layers[0].weights.empty();
  const std::string route = has_weight ? RouteOf(layers[0].weights[0]) : RandomToken();
  return Run(*connection_, route, [&](Operation& op) -> absl::StatusOr<TensorReply> {
    wire::StackArena arena;
    auto& request = arena.Make<v1::StreamGemmRequest>();
    ABSL_RETURN_IF_ERROR(SendGemm(op, x, options, *request.mutable_gemm()));
    v1::Chain& chain = *request.mutable_gemm()->mutable_chain();
    for (const Layer& layer : layers) {
      ABSL_RETURN_IF_ERROR(SendLayer(op, layer, *chain.add_layers()));
    }
    return Multiply(op, request);
  });
}

absl::StatusOr<TopKReply> Client::TopK(const Tensor& x, const Matrix& matrix, int k,
                                       const GemmOptions& options) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<TopKReply> {
    v1::StreamGemmRequest request;
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, *request.mutable_gemm()));
    return Rank(op, x, k, options, request);
  });
}

absl::StatusOr<TopKReply> Client::TopK(const Tensor& x, const std::vector<WeightRef>& weights,
                                       int k, const GemmOptions& options) const {
  if (weights.empty()) return InvalidArgument("weights is empty; give at least one");
  GemmOptions rest = options;
  const Layer layer{weights, std::exchange(rest.bias, std::nullopt)};
  return Run(*connection_, RouteOf(weights[0]), [&](Operation& op) -> absl::StatusOr<TopKReply> {
    v1::StreamGemmRequest request;
    ABSL_RETURN_IF_ERROR(
        SendLayer(op, layer, *request.mutable_gemm()->mutable_chain()->add_layers()));
    return Rank(op, x, k, rest, request);
  });
}

absl::StatusOr<TensorReply> Client::Moe(const Tensor& x, const WeightRef& up, const WeightRef& down,
                                        const Tensor& expert_ids, const Tensor& expert_weights,
                                        const MoeOptions& options) const {
  if (options.activation == Activation::kNone) {
    return InvalidArgument("activation is kNone; name one, such as kGatedSilu");
  }
  return Run(*connection_, RouteOf(up), [&](Operation& op) -> absl::StatusOr<TensorReply> {
    wire::StackArena arena;
    auto& request = arena.Make<v1::StreamGemmRequest>();
    op.DeliverTo(options.out);
    v1::MoeRequest& moe = *request.mutable_moe();
    *moe.mutable_up() = ToProto(up);
    *moe.mutable_down() = ToProto(down);
    moe.set_activation(OnWire(options.activation));
    moe.set_input_scaling(OnWire(options.input_scaling));
    if (options.out_dtype) moe.set_out_dtype(wire::ToProto(*options.out_dtype));
    ABSL_RETURN_IF_ERROR(op.Send(expert_ids, *moe.mutable_expert_ids()));
    ABSL_RETURN_IF_ERROR(op.Send(expert_weights, *moe.mutable_expert_weights()));
    ABSL_RETURN_IF_ERROR(op.Send(x, *moe.mutable_x()));
    return Multiply(op, request);
  });
}

}  // namespace quantd::client
