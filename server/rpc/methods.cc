#include "server/rpc/methods.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "formats/status.h"
#include "rpc/health.pb.h"
#include "server/rpc/handlers.h"
#include "server/rpc/parse.h"
#include "wire/raw_messages.h"
#include "wire/wire.h"

namespace quantd::rpc {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

constexpr std::string_view kService = "quantd.v1.QuantService";
constexpr std::string_view kHealthService = "grpc.health.v1.Health";
constexpr std::chrono::milliseconds kHealthWatchInterval(200);
// Anyone may ask for the health.
constexpr size_t kMaxHealthRequestBytes = 1024;
constexpr int kMaxHealthWatches = 1024;

bool ChangesWeights(const google::protobuf::Message& /*request*/) { return false; }
bool ChangesWeights(const v1::QuantizeRequest& request) { return request.has_keep(); }
bool ChangesWeights(const v1::CreateWeightRequest& /*request*/) { return true; }
bool ChangesWeights(const v1::DeleteWeightRequest& /*request*/) { return true; }

absl::Status NoRequest() { return absl::CancelledError("the call ended before its request came"); }

template <typename Message, typename Reply>
absl::Status AnswerUnary(Request& request, absl::Cord bytes,
                         absl::FunctionRef<void(const google::protobuf::Message&)> deliver) {
  Message message;
  Reply reply;
  absl::Status status = request.Parse(bytes, message);
  bytes.Clear();
  if (status.ok() && ChangesWeights(message)) {
    status = request.Reauthenticate();  // The message may have taken long to arrive.
    if (status.ok()) status = request.CheckMayWrite();
  }
  if (status.ok()) {
    status = request.Run([&](Exchange& call) { return Handle(call, message, reply); });
  }
  v1::RunInfo* run = nullptr;
  if constexpr (requires { reply.mutable_run(); }) run = reply.mutable_run();
  ABSL_RETURN_IF_ERROR(request.Finish(status, run));
  deliver(reply);
  return absl::OkStatus();
}

Task ServeUnary(std::shared_ptr<Stream> stream, std::string_view name, UnaryHandler answer) {
  std::optional<Request> request(std::in_place, stream->backend(), name, *stream);
  absl::Status status = request->Admit(stream->slot());
  if (status.ok()) {
    const bool came = co_await stream->Read();
    if (!came) status = NoRequest();
  }
  Outgoing outgoing;
  if (status.ok()) {
    const bool multiplies = name == "Gemm" || name == "Moe";
    const Pollers::Away away(stream->pollers(),
                             multiplies ? Pollers::Stay::kBrief : Pollers::Stay::kLong);
    status = answer(*request, stream->TakeMessage(),
                    [&](const auto& reply) { outgoing = stream->Serialize(reply); });
  } else {
    status = request->Finish(status);
  }
  const std::string id = request->id();
  request.reset();
  if (status.ok()) {
    co_await stream->WriteAndFinish(outgoing);
  } else {
    co_await stream->Finish(status, id);
  }
}

template <typename Message, typename Reply>
constexpr Method Unary(std::string_view name) {
  const auto serve = [](std::shared_ptr<Stream> stream, std::string_view name) {
    return ServeUnary(std::move(stream), name, AnswerUnary<Message, Reply>);
  };
  return {kService, name, serve, AnswerUnary<Message, Reply>};
}

Task ServeUpload(std::shared_ptr<Stream> stream, std::string_view name) {
  Request request(stream->backend(), name, *stream);
  request.SetPacedByCaller();
  v1::WriteBufferRequest chunk;
  v1::WriteBufferResponse reply;
  absl::Status status = request.Admit(stream->slot());
  while (status.ok()) {
    const bool came = co_await stream->Read();
    if (!came) break;
    const Pollers::Away away(stream->pollers());
    const std::string previous_id = chunk.id();
    status = request.Reauthenticate();
    absl::Cord bytes = stream->TakeMessage();
    const auto size = static_cast<int64_t>(bytes.size());
    // It goes from gRPC's slices straight into the buffer.
    const absl::Cord data = wire::TakeField(bytes, v1::WriteBufferRequest::kDataFieldNumber);
    if (status.ok()) status = request.Parse(bytes, chunk);
    if (status.ok()) status = request.HoldMemory(size + static_cast<int64_t>(bytes.size()));
    if (!status.ok()) break;
    if (chunk.id().empty()) chunk.set_id(previous_id);
    status = request.Run([&](Exchange& call) { return Handle(call, chunk, data, reply); });
  }
  if (status.ok()) status = request.Run([](Exchange& call) { return call.CheckWanted(); });
  status = request.Finish(status);
  if (status.ok()) {
    const Outgoing outgoing = stream->Serialize(reply);
    co_await stream->WriteAndFinish(outgoing);
  } else {
    co_await stream->Finish(status, request.id());
  }
}

// A ReadBufferResponse whose data stays where it is, so that an unread one costs no memory.
Outgoing ChunkOf(const Tensor& range, size_t start, uint64_t range_offset) {
  v1::ReadBufferResponse head;
  head.set_offset(range_offset + start);
  const grpc::Slice data(
      const_cast<char*>(range.data<char>()) + start,
      std::min(wire::kChunkBytes, range.bytes().size() - start),
      [](void* kept) { delete static_cast<Tensor*>(kept); }, new Tensor(range));
  return {wire::WithField(head, v1::ReadBufferResponse::kDataFieldNumber, data)};
}

Task ServeDownload(std::shared_ptr<Stream> stream, std::string_view name) {
  Request request(stream->backend(), name, *stream);
  request.SetPacedByCaller();
  v1::ReadBufferRequest message;
  Tensor range;
  absl::Status status = request.Admit(stream->slot());
  if (status.ok()) {
    const bool came = co_await stream->Read();
    status = came ? request.Parse(stream->TakeMessage(), message) : NoRequest();
  }
  if (status.ok()) {
    const Pollers::Away away(stream->pollers());
    status = request.Run([&](Exchange& call) { return Handle(call, message, range); });
  }
  for (size_t start = 0; status.ok() && start < range.bytes().size(); start += wire::kChunkBytes) {
    const Outgoing chunk = ChunkOf(range, start, message.offset());
    const bool sent = co_await stream->Write(chunk, /*bulk=*/true);
    if (!sent) status = absl::CancelledError("the caller stopped reading");
  }
  {
    // If the buffer was deleted meanwhile, this frees it.
    const Pollers::Away away(stream->pollers());
    range = {};
  }
  status = request.Finish(status);
  co_await stream->Finish(status, request.id());
}

HealthCheckResponse HealthOf(const Health& health, const absl::Cord& bytes) {
  HealthCheckRequest request;
  const bool known = bytes.size() <= kMaxHealthRequestBytes && Parse(bytes, request).ok() &&
                     (request.service().empty() || request.service() == kService);
  HealthCheckResponse reply;
  reply.set_status(!known             ? HealthCheckResponse::SERVICE_UNKNOWN
                   : health.serving() ? HealthCheckResponse::SERVING
                                      : HealthCheckResponse::NOT_SERVING);
  return reply;
}

// Health is outside --max-streams: a busy daemon must not look dead, and callers without
// credentials must not take the places of others.
Task ServeHealthCheck(std::shared_ptr<Stream> stream, std::string_view /*name*/) {
  stream->GiveUpSlot();
  co_await stream->Read();
  const HealthCheckResponse reply = HealthOf(stream->backend().health, stream->TakeMessage());
  if (reply.status() == HealthCheckResponse::SERVICE_UNKNOWN) {
    const absl::Status status =
        absl::NotFoundError(absl::StrCat("service is unknown; use ", kService, ", or none"));
    co_await stream->Finish(status);
  } else {
    const Outgoing outgoing = stream->Serialize(reply);
    co_await stream->WriteAndFinish(outgoing);
  }
}

Task ServeHealthWatch(std::shared_ptr<Stream> stream, std::string_view /*name*/) {
  const Health& health = stream->backend().health;
  stream->GiveUpSlot();
  const metrics::Share watch(stream->backend().traffic.health_watches, 1);
  absl::Status status;
  if (watch.Exceeds(kMaxHealthWatches)) {
    status = absl::ResourceExhaustedError("too many callers watch the health; use Check");
  }
  if (status.ok()) co_await stream->Read();
  const absl::Cord request(
      std::string(stream->TakeMessage().Subcord(0, kMaxHealthRequestBytes + 1)));
  HealthCheckResponse::ServingStatus told = HealthCheckResponse::UNKNOWN;
  while (status.ok() && !stream->HasGone()) {
    if (health.stopping()) status = absl::UnavailableError("the daemon is shutting down");
    const HealthCheckResponse reply = HealthOf(health, request);
    if (std::exchange(told, reply.status()) != reply.status()) {
      const Outgoing outgoing = stream->Serialize(reply);
      co_await stream->Write(outgoing);
    }
    if (status.ok()) co_await stream->Sleep(kHealthWatchInterval);
  }
  co_await stream->Finish(status);
}

constexpr Method kMethods[] = {
    Unary<v1::QuantizeRequest, v1::QuantizeResponse>("Quantize"),
    Unary<v1::PackRequest, v1::PackResponse>("Pack"),
    Unary<v1::UnpackRequest, v1::UnpackResponse>("Unpack"),
    Unary<v1::DequantizeRequest, v1::DequantizeResponse>("Dequantize"),
    Unary<v1::GemmRequest, v1::GemmResponse>("Gemm"),
    Unary<v1::MoeRequest, v1::MoeResponse>("Moe"),
    {kService, "StreamGemm", ServeGemmStream},
    Unary<v1::CreateWeightRequest, v1::CreateWeightResponse>("CreateWeight"),
    Unary<v1::GetWeightRequest, v1::GetWeightResponse>("GetWeight"),
    Unary<v1::ListWeightsRequest, v1::ListWeightsResponse>("ListWeights"),
    Unary<v1::DeleteWeightRequest, v1::DeleteWeightResponse>("DeleteWeight"),
    Unary<v1::CreateBufferRequest, v1::CreateBufferResponse>("CreateBuffer"),
    {kService, "WriteBuffer", ServeUpload},
    {kService, "ReadBuffer", ServeDownload},
    Unary<v1::DeleteBufferRequest, v1::DeleteBufferResponse>("DeleteBuffer"),
    Unary<v1::GetServerInfoRequest, v1::GetServerInfoResponse>("GetServerInfo"),
    {kHealthService, "Check", ServeHealthCheck},
    {kHealthService, "Watch", ServeHealthWatch},
    {"grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", ServeReflection},
    {"grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo", ServeReflection},
};

}  // namespace

std::span<const Method> Methods() { return kMethods; }

}  // namespace quantd::rpc
