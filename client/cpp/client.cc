#include "client/cpp/client.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/strings/ascii.h"
#include "client/cpp/operation.h"
#include "formats/status.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

constexpr std::chrono::seconds kConnectTimeout(10);
constexpr int kMaxAttempts = 3;

// Returns body(operation). The daemon answers Aborted when it has lost the operation's buffers,
// and has then done nothing, so the operation starts again.
template <typename Body>
std::invoke_result_t<Body, Operation&> Run(const Connection& connection, const std::string& route,
                                           const Body& body) {
  for (int attempt = 1;; ++attempt) {
    Operation operation(connection, route, connection.timeout());
    auto result = body(operation);
    if (!absl::IsAborted(result.status()) || attempt == kMaxAttempts) return result;
  }
}

// Calls on one weight go to one daemon. Metadata must be short and printable, which names need not.
std::string RouteOf(const WeightRef& weight) {
  constexpr size_t kMaxBytes = 128;
  std::string route = weight.key().substr(0, kMaxBytes);
  std::ranges::replace_if(route, [](char c) { return !absl::ascii_isgraph(c); }, '_');
  return route;
}

std::string RouteOf(const Matrix& matrix) {
  const auto* weight = std::get_if<WeightRef>(&matrix);
  return weight != nullptr ? RouteOf(*weight) : RandomToken();
}

v1::WeightRef ToProto(const WeightRef& weight) {
  v1::WeightRef message;
  weight.is_id() ? message.set_id(weight.key()) : message.set_name(weight.key());
  return message;
}

template <typename Request>
absl::Status SendMatrix(Operation& operation, const Matrix& matrix, Request& request) {
  if (const auto* quantized = std::get_if<Quantized>(&matrix)) {
    return operation.Send(*quantized, *request.mutable_quantized());
  }
  *request.mutable_weight() = ToProto(std::get<WeightRef>(matrix));
  return absl::OkStatus();
}

absl::Status SendOptions(Operation& operation, const WeightOptions& options,
                         const std::string& request_id, v1::WeightOptions& message) {
  message.set_name(options.name);
  message.set_request_id(request_id);
  return options.bias ? operation.Send(*options.bias, *message.mutable_bias()) : absl::OkStatus();
}

absl::StatusOr<v1::QuantizeRequest> SendQuantize(Operation& operation,
                                                 const std::vector<Tensor>& sources,
                                                 const QuantizeOptions& options) {
  v1::QuantizeRequest request;
  *request.mutable_scheme() = wire::ToProto(options.scheme);
  request.set_rule(options.rule);
  request.set_method(options.method);
  request.set_prune_share(options.prune_share);
  if (options.scale_dtype) request.set_scale_dtype(wire::ToProto(*options.scale_dtype));
  if (options.tensor_scale) request.set_tensor_scale(*options.tensor_scale);
  if (options.g_idx) {
    ABSL_RETURN_IF_ERROR(operation.Send(*options.g_idx, *request.mutable_g_idx()));
  }
  for (const Tensor& source : sources) {
    ABSL_RETURN_IF_ERROR(operation.Send(source, *request.add_sources()));
  }
  return request;
}

template <typename Field>
std::vector<typename Field::value_type> ToVector(const Field& field) {
  return {field.begin(), field.end()};
}

RunInfo FromProto(const v1::RunInfo& run) {
  return {run.device(),         run.kernel(),           run.queue_seconds(), run.copy_in_seconds(),
          run.kernel_seconds(), run.copy_out_seconds(), run.total_seconds()};
}

std::vector<QuantizeLoss> LossesOf(const v1::QuantizeResponse& reply) {
  std::vector<QuantizeLoss> losses;
  for (const v1::QuantizeResult& result : reply.results()) {
    const v1::QuantizeLoss& loss = result.loss();
    losses.push_back({loss.relative_rms_error(), loss.max_abs_error(), loss.dropped_nonzeros()});
  }
  return losses;
}

absl::StatusOr<Weight> FromProto(const v1::Weight& message) {
  if (message.shape_size() != 2) return absl::InternalError("the reply's weight has no [N, K]");
  Weight weight{.id = message.id(),
                .name = message.name(),
                .n = message.shape(0),
                .k = message.shape(1),
                .has_bias = message.has_bias(),
                .size_bytes = static_cast<int64_t>(message.size_bytes()),
                .devices = ToVector(message.devices())};
  weight.create_time += std::chrono::seconds(message.create_time().seconds()) +
                        std::chrono::microseconds(message.create_time().nanos() / 1000);
  ABSL_ASSIGN_OR_RETURN(const SchemeSpec spec, wire::FromProto(message.scheme()));
  ABSL_ASSIGN_OR_RETURN(weight.scheme, ResolveScheme(spec, weight.n, weight.k));
  return weight;
}

// Kinds of sparsity that a newer daemon knows and this client does not are left out.
ServerInfo FromProto(const v1::GetServerInfoResponse& reply) {
  const v1::Limits& limits = reply.limits();
  ServerInfo info{.version = reply.version(),
                  .max_message_bytes = static_cast<int64_t>(limits.max_message_bytes()),
                  .max_tensor_bytes = static_cast<int64_t>(limits.max_tensor_bytes()),
                  .max_buffer_bytes = static_cast<int64_t>(limits.max_buffer_bytes()),
                  .max_name_bytes = limits.max_name_bytes()};
  for (const v1::DeviceInfo& device : reply.devices()) {
    info.devices.push_back(
        {device.name(), device.model(), device.compute_capability(), device.kernel_capability(),
         static_cast<int64_t>(device.memory_total_bytes()),
         static_cast<int64_t>(device.memory_used_bytes()), ToVector(device.disabled_kernels())});
  }
  for (const v1::SchemeInfo& scheme : reply.schemes()) {
    std::vector<Sparsity> sparsities;
    for (int i = 0; i < scheme.sparsities_size(); ++i) {
      const absl::StatusOr<Sparsity> sparsity = wire::FromProto(scheme.sparsities(i));
      if (sparsity.ok()) sparsities.push_back(*sparsity);
    }
    info.schemes.push_back({scheme.name(), scheme.codes(), scheme.activations(),
                            ToVector(scheme.group_sizes()), sparsities, ToVector(scheme.rules()),
                            ToVector(scheme.layouts())});
  }
  for (const v1::KernelSupport& kernel : reply.kernels()) {
    const absl::StatusOr<Sparsity> sparsity = wire::FromProto(kernel.sparsity());
    if (!sparsity.ok()) continue;
    info.kernels.push_back({kernel.scheme(), *sparsity, kernel.compute_capability(),
                            kernel.kernel(), kernel.native(), kernel.run_on_hardware()});
  }
  return info;
}

}  // namespace

Client::Client(std::shared_ptr<const Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  auto connection = std::make_shared<const Connection>(address, options.timeout, nullptr);
  absl::Status status = Operation(*connection, RandomToken(), kConnectTimeout)
                            .Call(&Stub::GetServerInfo, v1::GetServerInfoRequest())
                            .status();
  if (status.ok()) return Client(std::move(connection));
  if (absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(absl::StrCat("what is at ", Quoted(address),
                                             " does not answer like quantd; correct the address (",
                                             status.ToString(), ")"));
}

absl::StatusOr<Client> Client::StartLocal(const LocalOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<PrivateDaemon> daemon,
                        PrivateDaemon::Start(options.program, options.flags));
  const std::string address = daemon->address();
  return Client(
      std::make_shared<const Connection>(address, options.client.timeout, std::move(daemon)));
}

const std::string& Client::address() const { return connection_->address(); }

absl::StatusOr<ServerInfo> Client::GetServerInfo() const {
  Operation operation(*connection_, RandomToken(), connection_->timeout());
  ABSL_ASSIGN_OR_RETURN(const auto* reply,
                        operation.Call(&Stub::GetServerInfo, v1::GetServerInfoRequest()));
  return FromProto(*reply);
}

absl::StatusOr<QuantizeReply> Client::Quantize(const std::vector<Tensor>& sources,
                                               const QuantizeOptions& options) const {
  return Run(*connection_, RandomToken(), [&](Operation& op) -> absl::StatusOr<QuantizeReply> {
    ABSL_ASSIGN_OR_RETURN(const auto request, SendQuantize(op, sources, options));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Quantize, request));
    QuantizeReply result{.losses = LossesOf(*reply), .run = FromProto(reply->run())};
    for (const v1::QuantizeResult& part : reply->results()) {
      ABSL_ASSIGN_OR_RETURN(result.matrices.emplace_back(), op.Receive(part.quantized()));
    }
    return result;
  });
}

absl::StatusOr<TensorReply> Client::Dequantize(const Matrix& matrix,
                                               std::optional<DType> dtype) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<TensorReply> {
    v1::DequantizeRequest request;
    if (dtype) request.set_dtype(wire::ToProto(*dtype));
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, request));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Dequantize, request));
    ABSL_ASSIGN_OR_RETURN(Tensor tensor, op.Receive(reply->tensor()));
    return TensorReply{std::move(tensor), FromProto(reply->run())};
  });
}

absl::StatusOr<PackReply> Client::Pack(const Matrix& matrix, std::string_view layout) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<PackReply> {
    v1::PackRequest request;
    request.set_layout(layout);
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, request));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Pack, request));
    PackReply result{.notes = ToVector(reply->notes()), .run = FromProto(reply->run())};
    for (const auto& [name, tensor] : reply->tensors()) {
      ABSL_ASSIGN_OR_RETURN(result.tensors[name], op.Receive(tensor));
    }
    return result;
  });
}

absl::StatusOr<UnpackReply> Client::Unpack(const TensorMap& tensors, std::string_view layout,
                                           const UnpackOptions& options) const {
  return Run(*connection_, RandomToken(), [&](Operation& op) -> absl::StatusOr<UnpackReply> {
    v1::UnpackRequest request;
    request.set_layout(layout);
    request.mutable_shape()->Assign(options.shape.begin(), options.shape.end());
    *request.mutable_scheme() = wire::ToProto(options.scheme);
    for (const auto& [name, tensor] : tensors) {
      ABSL_RETURN_IF_ERROR(op.Send(tensor, (*request.mutable_tensors())[name]));
    }
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Unpack, request));
    ABSL_ASSIGN_OR_RETURN(Quantized matrix, op.Receive(reply->quantized()));
    return UnpackReply{std::move(matrix), ToVector(reply->notes()), FromProto(reply->run())};
  });
}

absl::StatusOr<TensorReply> Client::Gemm(const Tensor& x, const Matrix& matrix,
                                         const GemmOptions& options) const {
  constexpr v1::InputScaling kScalings[] = {
      v1::INPUT_SCALING_UNSPECIFIED, v1::INPUT_SCALING_PER_TOKEN, v1::INPUT_SCALING_PER_TENSOR};
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<TensorReply> {
    v1::GemmRequest request;
    if (options.out_dtype) request.set_out_dtype(wire::ToProto(*options.out_dtype));
    if (options.input_scale) request.set_input_scale(*options.input_scale);
    if (options.out_scale) request.set_out_scale(*options.out_scale);
    request.set_input_scaling(kScalings[static_cast<int>(options.input_scaling)]);
    if (options.bias) {
      ABSL_RETURN_IF_ERROR(op.Send(*options.bias, *request.mutable_bias()));
    }
    ABSL_RETURN_IF_ERROR(op.Send(x, *request.mutable_x()));
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, request));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Gemm, request));
    ABSL_ASSIGN_OR_RETURN(Tensor y, op.Receive(reply->y()));
    return TensorReply{std::move(y), FromProto(reply->run())};
  });
}

absl::StatusOr<PutReply> Client::Put(const std::vector<Quantized>& blocks,
                                     const WeightOptions& options) const {
  const std::string request_id = RandomToken();
  return Run(*connection_, request_id, [&](Operation& op) -> absl::StatusOr<PutReply> {
    v1::CreateWeightRequest request;
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_options()));
    for (const Quantized& block : blocks) {
      ABSL_RETURN_IF_ERROR(op.Send(block, *request.add_blocks()));
    }
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::CreateWeight, request));
    ABSL_ASSIGN_OR_RETURN(Weight weight, FromProto(reply->weight()));
    return PutReply{.weight = std::move(weight), .run = FromProto(reply->run())};
  });
}

absl::StatusOr<PutReply> Client::QuantizeAndPut(const std::vector<Tensor>& sources,
                                                const QuantizeOptions& quantize,
                                                const WeightOptions& options) const {
  const std::string request_id = RandomToken();
  return Run(*connection_, request_id, [&](Operation& op) -> absl::StatusOr<PutReply> {
    ABSL_ASSIGN_OR_RETURN(auto request, SendQuantize(op, sources, quantize));
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_keep()));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Quantize, request));
    ABSL_ASSIGN_OR_RETURN(Weight weight, FromProto(reply->weight()));
    return PutReply{std::move(weight), LossesOf(*reply), FromProto(reply->run())};
  });
}

absl::StatusOr<Weight> Client::Get(const WeightRef& weight) const {
  v1::GetWeightRequest request;
  *request.mutable_weight() = ToProto(weight);
  Operation operation(*connection_, RouteOf(weight), connection_->timeout());
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.Call(&Stub::GetWeight, request));
  return FromProto(reply->weight());
}

absl::StatusOr<FetchReply> Client::Fetch(const WeightRef& weight) const {
  v1::GetWeightRequest request;
  *request.mutable_weight() = ToProto(weight);
  request.set_include_tensors(true);
  return Run(*connection_, RouteOf(weight), [&](Operation& op) -> absl::StatusOr<FetchReply> {
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::GetWeight, request));
    FetchReply result;
    ABSL_ASSIGN_OR_RETURN(result.weight, FromProto(reply->weight()));
    ABSL_ASSIGN_OR_RETURN(result.matrix, op.Receive(reply->quantized()));
    if (reply->has_bias()) {
      ABSL_ASSIGN_OR_RETURN(result.bias, op.Receive(reply->bias()));
    }
    return result;
  });
}

absl::StatusOr<std::vector<Weight>> Client::List() const {
  Operation operation(*connection_, RandomToken(), connection_->timeout());
  std::vector<Weight> weights;
  v1::ListWeightsRequest request;
  do {
    ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.Call(&Stub::ListWeights, request));
    for (const v1::Weight& weight : reply->weights()) {
      ABSL_ASSIGN_OR_RETURN(weights.emplace_back(), FromProto(weight));
    }
    request.set_page_token(reply->next_page_token());
  } while (!request.page_token().empty());
  return weights;
}

absl::Status Client::Delete(const WeightRef& weight) const {
  v1::DeleteWeightRequest request;
  *request.mutable_weight() = ToProto(weight);
  Operation operation(*connection_, RouteOf(weight), connection_->timeout());
  return operation.Call(&Stub::DeleteWeight, request).status();
}

}  // namespace quantd::client
