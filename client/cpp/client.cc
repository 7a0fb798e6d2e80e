#include "client/cpp/client.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "client/cpp/bands.h"
#include "client/cpp/operation.h"
#include "client/cpp/replies.h"
#include "formats/status.h"
#include "wire/stack_arena.h"
#include "wire/wire.h"

namespace quantd::client {
namespace {

constexpr std::chrono::seconds kConnectTimeout(10);
// A private daemon that has gone does not come back.
constexpr int kMaxPrivateRetries = 2;

// Calls on one weight go to one daemon, whether they give its name or its id. Metadata must be
// short and printable, which names need not.
std::string RouteOf(const WeightRef& weight) {
  constexpr size_t kMaxBytes = 128;
  std::string route = (weight.name().empty() ? weight.key() : weight.name()).substr(0, kMaxBytes);
  std::ranges::replace_if(route, [](char c) { return !absl::ascii_isgraph(c); }, '_');
  return route;
}

std::string RouteOf(const Matrix& matrix) {
  const auto* weight = std::get_if<WeightRef>(&matrix);
  return weight != nullptr ? RouteOf(*weight) : RandomToken();
}

// The daemon that serves a name learns of its new holder at once.
std::string RouteOf(const WeightOptions& options) {
  return options.name.empty() ? RandomToken() : RouteOf(WeightRef::ByName(options.name));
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
  message.set_replicas(options.replicas);
  if (options.replaces) {
    ABSL_RETURN_IF_ERROR(operation.connection().CheckKnows("replaces"));
    message.set_replaces(*options.replaces);
  }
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
  request.set_act_order(options.act_order);
  request.set_damping(options.damping);
  request.set_positive_scales(options.positive_scales);
  if (options.input_absmax) request.set_input_absmax(*options.input_absmax);
  if (options.hessian) {
    ABSL_RETURN_IF_ERROR(operation.Send(*options.hessian, *request.mutable_hessian()));
  }
  if (options.g_idx) {
    ABSL_RETURN_IF_ERROR(operation.Send(*options.g_idx, *request.mutable_g_idx()));
  }
  for (const Tensor& source : sources) {
    ABSL_RETURN_IF_ERROR(operation.Send(source, *request.add_sources()));
  }
  return request;
}

absl::Status WrongResultCount() {
  return absl::InternalError("the reply does not have one result for each source");
}

absl::StatusOr<QuantizeReply> QuantizeAtOnce(Operation& operation,
                                             const std::vector<Tensor>& sources,
                                             const QuantizeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const auto request, SendQuantize(operation, sources, options));
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.Call(&Stub::Quantize, request));
  if (reply->results_size() != request.sources_size()) return WrongResultCount();
  QuantizeReply result{.losses = LossesOf(*reply), .notes = ToVector(reply->notes())};
  for (const v1::QuantizeResult& part : reply->results()) {
    ABSL_ASSIGN_OR_RETURN(result.matrices.emplace_back(), operation.Receive(part.quantized()));
  }
  result.run = operation.Describe(reply->run());
  return result;
}

absl::StatusOr<QuantizeReply> ReadAndQuantize(const Connection& connection,
                                              Clock::time_point deadline, DType dtype,
                                              const Shape& whole, Client::RowReader read,
                                              const QuantizeOptions& options) {
  const int64_t n = whole.front();
  const auto quantize = [&](Operation& operation, int64_t first,
                            int64_t count) -> absl::StatusOr<QuantizeReply> {
    const PlacementScope scope(&connection.segments());
    ABSL_ASSIGN_OR_RETURN(const Tensor rows, read(first, count));
    Shape shape = whole;
    shape.front() = count;
    if (rows.dtype() != dtype || rows.shape() != shape) {
      return absl::FailedPreconditionError(absl::StrCat(
          "read(", first, ", ", count, ") gave ", Name(rows.dtype()), " ", ShapeText(rows.shape()),
          "; it must give ", Name(dtype), " ", ShapeText(shape)));
    }
    return QuantizeAtOnce(operation, {rows}, options);
  };
  const int64_t bytes = connection.options().connections > 1 ? kOverlappedBandBytes : kBandBytes;
  const int64_t rows = whole.size() == 3 ? ExpertsPerBand(dtype, whole, options, bytes)
                                         : RowsPerBand(dtype, n, whole.back(), options, bytes);
  if (rows < n) {
    auto reply = QuantizeInBands(connection, deadline, n, rows, quantize);
    // Only the whole matrix gets a refusal with the right position.
    if (!absl::IsInvalidArgument(reply.status())) return reply;
  }
  return RunBy(connection, RandomToken(), deadline,
               [&](Operation& op) { return quantize(op, 0, n); });
}

// Both enums have the numbers of the proto's.
static_assert(static_cast<int>(InputScaling::kTorchao) == v1::INPUT_SCALING_TORCHAO &&
              static_cast<int>(Activation::kClampedSwiglu) == v1::ACTIVATION_CLAMPED_SWIGLU);
v1::InputScaling ToProto(InputScaling scaling) { return static_cast<v1::InputScaling>(scaling); }
v1::Activation ToProto(Activation activation) { return static_cast<v1::Activation>(activation); }

// All of a Gemm but its matrix.
absl::Status SendGemm(Operation& operation, const Tensor& x, const GemmOptions& options,
                      v1::GemmRequest& request) {
  if (options.out_dtype) request.set_out_dtype(wire::ToProto(*options.out_dtype));
  if (options.input_scale) request.set_input_scale(*options.input_scale);
  if (options.out_scale) request.set_out_scale(*options.out_scale);
  request.set_input_scaling(ToProto(options.input_scaling));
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
  message.set_activation(ToProto(layer.activation));
  return layer.bias ? operation.Send(*layer.bias, *message.mutable_bias()) : absl::OkStatus();
}

absl::StatusOr<TensorReply> Multiply(Operation& operation, v1::StreamGemmRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.CallGemm(request));
  ABSL_ASSIGN_OR_RETURN(Tensor y, operation.Receive(reply->y()));
  return TensorReply{std::move(y), operation.Describe(reply->run())};
}

// `request` has its matrix.
absl::StatusOr<TopKReply> Rank(Operation& operation, const Tensor& x, int k,
                               const GemmOptions& options, v1::StreamGemmRequest& request) {
  if (k < 1) return InvalidArgument("k is ", k, "; use at least 1");
  request.mutable_gemm()->set_top_k(k);
  ABSL_RETURN_IF_ERROR(SendGemm(operation, x, options, *request.mutable_gemm()));
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.CallGemm(request));
  ABSL_ASSIGN_OR_RETURN(Tensor values, operation.Receive(reply->y()));
  ABSL_ASSIGN_OR_RETURN(Tensor indices, operation.Receive(reply->indices()));
  return TopKReply{std::move(values), std::move(indices), operation.Describe(reply->run())};
}

// Quantizes `rows` into buffers, as the next block of `create`.
absl::Status AddBlock(Operation& operation, const Tensor& rows, const QuantizeOptions& options,
                      v1::CreateWeightRequest& create, PutReply& result) {
  ABSL_ASSIGN_OR_RETURN(auto request, SendQuantize(operation, {rows}, options));
  request.set_delivery(v1::DELIVERY_BUFFER);
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.Call(&Stub::Quantize, request));
  if (reply->results_size() != 1) return WrongResultCount();
  const v1::Quantized& block = *create.add_blocks() = reply->results(0).quantized();
  result.losses.push_back(LossesOf(*reply).front());
  result.notes = ToVector(reply->notes());
  operation.DropInputs();
  if (block.tensor_scale().value() == create.blocks(0).tensor_scale().value()) {
    return absl::OkStatus();
  }
  return InvalidArgument("tensor_scale is not set, so each chunk got its own; give one for all");
}

// The first call, which waits for no daemon to appear.
absl::StatusOr<ServerInfo> Greet(const Connection& connection) {
  absl::StatusOr<ServerInfo> info;
  Retry(connection, RandomToken(), Clock::now() + kConnectTimeout, [&](Operation& operation) {
    const auto reply = operation.Call(&Stub::GetServerInfo, v1::GetServerInfoRequest());
    reply.ok() ? info = FromProto(**reply) : info = reply.status();
    return connection.CannotConnect() ? absl::OkStatus() : info.status();
  }).IgnoreError();
  if (!absl::IsDeadlineExceeded(info.status()) && !absl::IsUnimplemented(info.status()))
    return info;
  return absl::UnavailableError(absl::StrCat("what is at ", Quoted(connection.address()),
                                             " does not answer like quantd; correct the address (",
                                             info.status().ToString(), ")"));
}

}  // namespace

Client::Client(std::shared_ptr<const Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  ABSL_ASSIGN_OR_RETURN(auto connection, Connection::Open(address, options, nullptr));
  ABSL_ASSIGN_OR_RETURN(const ServerInfo info, Greet(*connection));
  if (info.has_store) connection->streams().KeepRoutesApart();
  connection->SetInstanceId(info.instance_id);
  connection->segments().SetLease(std::chrono::duration<double>(info.buffer_lease_seconds));
  if (!options.local_socket.empty()) {
    ABSL_RETURN_IF_ERROR(connection->streams().OpenOne(Clock::now() + kConnectTimeout));
  }
  return Client(std::move(connection));
}

absl::StatusOr<Client> Client::StartLocal(const LocalOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<PrivateDaemon> daemon,
                        PrivateDaemon::Start(options.program, options.flags));
  const std::string address = daemon->address();
  ClientOptions client{.timeout = options.client.timeout,
                       .retries = std::min(options.client.retries, kMaxPrivateRetries),
                       .connections = options.client.connections,
                       .stream = options.client.stream,
                       .local_socket = options.client.stream ? daemon->local_socket() : "",
                       .busy_poll = options.client.busy_poll};
  ABSL_ASSIGN_OR_RETURN(auto connection,
                        Connection::Open(address, std::move(client), std::move(daemon)));
  return Client(std::move(connection));
}

const std::string& Client::address() const { return connection_->address(); }

const std::string& Client::local_socket() const { return connection_->options().local_socket; }

Placement& Client::placement() const { return connection_->segments(); }

absl::StatusOr<Tensor> Client::Allocate(DType dtype, Shape shape) const {
  const PlacementScope scope(&placement());
  return PlacedTensor(dtype, std::move(shape));
}

absl::StatusOr<ServerInfo> Client::GetServerInfo() const {
  return Run(*connection_, RandomToken(), [](Operation& op) -> absl::StatusOr<ServerInfo> {
    ABSL_ASSIGN_OR_RETURN(const auto* reply,
                          op.Call(&Stub::GetServerInfo, v1::GetServerInfoRequest()));
    return FromProto(*reply);
  });
}

absl::StatusOr<QuantizeReply> Client::Quantize(const std::vector<Tensor>& sources,
                                               const QuantizeOptions& options) const {
  const Clock::time_point deadline = connection_->NewDeadline();
  // Rows that are at hand gain from bands only if several can be on their way over a network.
  constexpr int64_t kMinBytesForBands = 32 << 20;
  if (connection_->options().connections > 1 && sources.size() == 1 &&
      (sources[0].rank() == 2 || sources[0].rank() == 3) &&
      sources[0].size_bytes() >= kMinBytesForBands && connection_->segments().Pool() == nullptr) {
    const Tensor& source = sources[0];
    auto reply = ReadAndQuantize(
        *connection_, deadline, source.dtype(), source.shape(),
        [&](int64_t first, int64_t count) { return source.Rows(first, count); }, options);
    // One call takes fewer buffers and streams than several bands.
    if (!absl::IsResourceExhausted(reply.status())) return reply;
  }
  return RunBy(*connection_, RandomToken(), deadline,
               [&](Operation& op) { return QuantizeAtOnce(op, sources, options); });
}

absl::StatusOr<QuantizeReply> Client::QuantizeRows(DType dtype, int64_t n, int64_t k,
                                                   RowReader read,
                                                   const QuantizeOptions& options) const {
  return ReadAndQuantize(*connection_, connection_->NewDeadline(), dtype, {n, k}, read, options);
}

absl::StatusOr<TensorReply> Client::Dequantize(const Matrix& matrix,
                                               std::optional<DType> dtype) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<TensorReply> {
    v1::DequantizeRequest request;
    if (dtype) request.set_dtype(wire::ToProto(*dtype));
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, request));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Dequantize, request));
    ABSL_ASSIGN_OR_RETURN(Tensor tensor, op.Receive(reply->tensor()));
    return TensorReply{std::move(tensor), op.Describe(reply->run())};
  });
}

absl::StatusOr<PackReply> Client::Pack(const Matrix& matrix, std::string_view layout) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<PackReply> {
    v1::PackRequest request;
    request.set_layout(layout);
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, request));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Pack, request));
    PackReply result{.notes = ToVector(reply->notes())};
    for (const auto& [name, tensor] : reply->tensors()) {
      ABSL_ASSIGN_OR_RETURN(result.tensors[name], op.Receive(tensor));
    }
    result.run = op.Describe(reply->run());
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
    return UnpackReply{std::move(matrix), ToVector(reply->notes()), op.Describe(reply->run())};
  });
}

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
    v1::MoeRequest& moe = *request.mutable_moe();
    *moe.mutable_up() = ToProto(up);
    *moe.mutable_down() = ToProto(down);
    moe.set_activation(ToProto(options.activation));
    moe.set_input_scaling(ToProto(options.input_scaling));
    if (options.out_dtype) moe.set_out_dtype(wire::ToProto(*options.out_dtype));
    ABSL_RETURN_IF_ERROR(op.Send(expert_ids, *moe.mutable_expert_ids()));
    ABSL_RETURN_IF_ERROR(op.Send(expert_weights, *moe.mutable_expert_weights()));
    ABSL_RETURN_IF_ERROR(op.Send(x, *moe.mutable_x()));
    return Multiply(op, request);
  });
}

absl::StatusOr<PutReply> Client::Put(const std::vector<Quantized>& blocks,
                                     const WeightOptions& options) const {
  const std::string request_id = RandomToken();
  return Run(*connection_, RouteOf(options), [&](Operation& op) -> absl::StatusOr<PutReply> {
    v1::CreateWeightRequest request;
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_options()));
    for (const Quantized& block : blocks) {
      ABSL_RETURN_IF_ERROR(op.Send(block, *request.add_blocks()));
    }
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::CreateWeight, request));
    ABSL_ASSIGN_OR_RETURN(Weight weight, FromProto(reply->weight()));
    return PutReply{.weight = std::move(weight), .run = op.Describe(reply->run())};
  });
}

absl::StatusOr<PutReply> Client::Put(const FetchReply& fetched, WeightOptions options) const {
  if (!options.bias) options.bias = fetched.bias;
  return Put(std::vector{fetched.matrix}, options);
}

absl::StatusOr<PutReply> Client::QuantizeAndPut(const std::vector<Tensor>& sources,
                                                const QuantizeOptions& quantize,
                                                const WeightOptions& options) const {
  const std::string request_id = RandomToken();
  return Run(*connection_, RouteOf(options), [&](Operation& op) -> absl::StatusOr<PutReply> {
    ABSL_ASSIGN_OR_RETURN(auto request, SendQuantize(op, sources, quantize));
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_keep()));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Quantize, request));
    ABSL_ASSIGN_OR_RETURN(Weight weight, FromProto(reply->weight()));
    return PutReply{std::move(weight), LossesOf(*reply), op.Describe(reply->run()),
                    ToVector(reply->notes())};
  });
}

absl::StatusOr<PutReply> Client::PutRows(int64_t count,
                                         absl::FunctionRef<absl::StatusOr<Tensor>(int64_t)> chunk,
                                         const QuantizeOptions& quantize,
                                         const WeightOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(const ServerInfo info, GetServerInfo());
  const std::chrono::duration<double> renewal(info.buffer_lease_seconds / 3);
  const std::string request_id = RandomToken();
  return Run(*connection_, RouteOf(options), [&](Operation& op) -> absl::StatusOr<PutReply> {
    v1::CreateWeightRequest request;
    PutReply result;
    Clock::time_point renewed = Clock::now();
    for (int64_t i = 0; i < count; ++i) {
      ABSL_ASSIGN_OR_RETURN(const Tensor rows, chunk(i));
      ABSL_RETURN_IF_ERROR(
          Prefixed(absl::StrCat("chunk ", i, ": "), AddBlock(op, rows, quantize, request, result)));
      if (Clock::now() - renewed < renewal) continue;
      renewed = Clock::now();
      ABSL_RETURN_IF_ERROR(op.RenewResults());
    }
    ABSL_RETURN_IF_ERROR(SendOptions(op, options, request_id, *request.mutable_options()));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::CreateWeight, request));
    ABSL_ASSIGN_OR_RETURN(result.weight, FromProto(reply->weight()));
    result.run = op.Describe(reply->run());
    return result;
  });
}

absl::StatusOr<Weight> Client::Get(const WeightRef& weight) const {
  v1::GetWeightRequest request;
  *request.mutable_weight() = ToProto(weight);
  return Run(*connection_, RouteOf(weight), [&](Operation& op) -> absl::StatusOr<Weight> {
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::GetWeight, request));
    return FromProto(reply->weight());
  });
}

absl::StatusOr<FetchReply> Client::Fetch(const WeightRef& weight) const {
  v1::GetWeightRequest request;
  *request.mutable_weight() = ToProto(weight);
  request.set_include_tensors(true);
  return Run(*connection_, RouteOf(weight), [&](Operation& op) -> absl::StatusOr<FetchReply> {
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::GetWeight, request));
    FetchReply result{.owner = reply->owner()};
    ABSL_ASSIGN_OR_RETURN(result.weight, FromProto(reply->weight()));
    ABSL_ASSIGN_OR_RETURN(result.matrix, op.Receive(reply->quantized()));
    if (reply->has_bias()) {
      ABSL_ASSIGN_OR_RETURN(result.bias, op.Receive(reply->bias()));
    }
    return result;
  });
}

absl::StatusOr<std::vector<Weight>> Client::List() const {
  return Run(*connection_, RandomToken(), [](Operation& op) -> absl::StatusOr<std::vector<Weight>> {
    std::vector<Weight> weights;
    v1::ListWeightsRequest request;
    do {
      ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::ListWeights, request));
      for (const v1::Weight& weight : reply->weights()) {
        ABSL_ASSIGN_OR_RETURN(weights.emplace_back(), FromProto(weight));
      }
      request.set_page_token(reply->next_page_token());
    } while (!request.page_token().empty());
    return weights;
  });
}

// By id where it can, since a name may have a new holder by the time of a retry.
absl::Status Client::Delete(const WeightRef& weight) const {
  v1::DeleteWeightRequest request;
  v1::WeightRef& target = *request.mutable_weight();
  if (weight.is_id()) target = ToProto(weight);
  bool was_sent = false;  // An attempt whose reply was lost may have done it.
  return Retry(*connection_, RouteOf(weight), connection_->NewDeadline(), [&](Operation& op) {
    for (std::string tried;; target.Clear()) {
      if (!target.has_id()) {
        v1::GetWeightRequest get;
        *get.mutable_weight() = ToProto(weight);
        const auto holder = op.Call(&Stub::GetWeight, get);
        if (was_sent && (holder.ok() || absl::IsNotFound(holder.status()))) return absl::OkStatus();
        if (!holder.ok() && !IsUnreadable(holder.status())) return holder.status();
        holder.ok() ? target.set_id((*holder)->weight().id()) : target.set_name(weight.key());
      }
      const bool is_repeat = std::exchange(was_sent, true);
      absl::Status status = op.Call(&Stub::DeleteWeight, request).status();
      if (!absl::IsNotFound(status)) return status;
      if (is_repeat) return absl::OkStatus();
      if (weight.is_id() || std::exchange(tried, target.id()) == target.id()) return status;
      was_sent = false;  // The name has changed hands since it was looked up.
    }
  });
}

}  // namespace quantd::client
