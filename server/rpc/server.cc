#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <utf8_validity.h>

#include <atomic>
#include <new>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "formats/status.h"
#include "quantd/v1/service.grpc.pb.h"
#include "server/rpc/exchange.h"
#include "server/rpc/handlers.h"

namespace quantd::rpc {
namespace {

using grpc::ServerContext;

// A message travels percent-encoded, at up to thrice its size, and clients take 8 KiB of metadata.
constexpr size_t kMaxMessageBytes = 2000;
// Clients may ping this often, with or without a call, before they count as abusive.
constexpr int kMinPingMillis = 500;
// After the last handler has returned, replies get this long to leave.
constexpr std::chrono::seconds kFlushTime(1);
// Asking gRPC whether a call was cancelled polls its queue, which takes longer than a small GEMM.
// A call younger than this has only just arrived, and is taken to be wanted.
constexpr std::chrono::milliseconds kFreshCall(1);

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  std::string_view text = status.message().substr(0, kMaxMessageBytes);
  text = text.substr(0, utf8_range::SpanStructurallyValid(text));
  return {static_cast<grpc::StatusCode>(status.code()),
          absl::StrCat(text, text.size() < status.message().size() ? "..." : "")};
}

absl::Status CheckWanted(const ServerContext& context, engine::Clock::time_point start) {
  if (context.deadline() <= std::chrono::system_clock::now()) {
    return absl::DeadlineExceededError("the call's deadline has passed");
  }
  if (engine::Clock::now() - start < kFreshCall || !context.IsCancelled()) return absl::OkStatus();
  return absl::CancelledError("the call was cancelled");
}

void Describe(const engine::RunInfo& run, double total_seconds, v1::RunInfo& message) {
  message.set_device(run.device);
  message.set_kernel(run.trace.kernel);
  message.set_queue_seconds(run.queue_seconds);
  message.set_copy_in_seconds(run.trace.copy_in_seconds);
  message.set_kernel_seconds(run.trace.kernel_seconds);
  message.set_copy_out_seconds(run.trace.copy_out_seconds);
  message.set_total_seconds(total_seconds);
}

// Each method passes its own name, which labels its metrics.
class Service final : public v1::QuantService::Service {
 public:
  Service(engine::Engine& engine, metrics::Metrics& metrics) : engine_(engine), metrics_(metrics) {}

  void RefuseNewCalls() { draining_ = true; }
  bool idle() const { return running_ == 0; }

  grpc::Status Quantize(ServerContext* context, const v1::QuantizeRequest* request,
                        v1::QuantizeResponse* reply) override {
    return Serve("Quantize", *context, *request, *reply);
  }
  grpc::Status Pack(ServerContext* context, const v1::PackRequest* request,
                    v1::PackResponse* reply) override {
    return Serve("Pack", *context, *request, *reply);
  }
  grpc::Status Unpack(ServerContext* context, const v1::UnpackRequest* request,
                      v1::UnpackResponse* reply) override {
    return Serve("Unpack", *context, *request, *reply);
  }
  grpc::Status Dequantize(ServerContext* context, const v1::DequantizeRequest* request,
                          v1::DequantizeResponse* reply) override {
    return Serve("Dequantize", *context, *request, *reply);
  }
  grpc::Status Gemm(ServerContext* context, const v1::GemmRequest* request,
                    v1::GemmResponse* reply) override {
    return Serve("Gemm", *context, *request, *reply);
  }
  grpc::Status CreateWeight(ServerContext* context, const v1::CreateWeightRequest* request,
                            v1::CreateWeightResponse* reply) override {
    return Serve("CreateWeight", *context, *request, *reply);
  }
  grpc::Status GetWeight(ServerContext* context, const v1::GetWeightRequest* request,
                         v1::GetWeightResponse* reply) override {
    return Serve("GetWeight", *context, *request, *reply);
  }
  grpc::Status ListWeights(ServerContext* context, const v1::ListWeightsRequest* request,
                           v1::ListWeightsResponse* reply) override {
    return Serve("ListWeights", *context, *request, *reply);
  }
  grpc::Status DeleteWeight(ServerContext* context, const v1::DeleteWeightRequest* request,
                            v1::DeleteWeightResponse* reply) override {
    return Serve("DeleteWeight", *context, *request, *reply);
  }
  grpc::Status CreateBuffer(ServerContext* context, const v1::CreateBufferRequest* request,
                            v1::CreateBufferResponse* reply) override {
    return Serve("CreateBuffer", *context, *request, *reply);
  }
  grpc::Status WriteBuffer(ServerContext* context,
                           grpc::ServerReader<v1::WriteBufferRequest>* stream,
                           v1::WriteBufferResponse* reply) override {
    const auto receive = [&](v1::WriteBufferRequest& chunk) { return stream->Read(&chunk); };
    return Serve("WriteBuffer", *context, receive, *reply);
  }
  grpc::Status ReadBuffer(ServerContext* context, const v1::ReadBufferRequest* request,
                          grpc::ServerWriter<v1::ReadBufferResponse>* stream) override {
    const auto send = [&](const v1::ReadBufferResponse& chunk) { return stream->Write(chunk); };
    return Serve("ReadBuffer", *context, *request, send);
  }
  grpc::Status DeleteBuffer(ServerContext* context, const v1::DeleteBufferRequest* request,
                            v1::DeleteBufferResponse* reply) override {
    return Serve("DeleteBuffer", *context, *request, *reply);
  }
  grpc::Status GetServerInfo(ServerContext* context, const v1::GetServerInfoRequest* request,
                             v1::GetServerInfoResponse* reply) override {
    return Serve("GetServerInfo", *context, *request, *reply);
  }

 private:
  template <typename Request, typename Reply>
  grpc::Status Serve(std::string_view rpc, const ServerContext& context, const Request& request,
                     Reply& reply) {
    v1::RunInfo* run = nullptr;
    if constexpr (requires { reply.mutable_run(); }) run = reply.mutable_run();
    return Serve(rpc, context, run, [&](Exchange& call) { return Handle(call, request, reply); });
  }

  // What every call goes through.
  grpc::Status Serve(std::string_view rpc, const ServerContext& context, v1::RunInfo* run,
                     absl::FunctionRef<absl::Status(Exchange&)> handle) {
    const engine::Clock::time_point start = engine::Clock::now();
    ++running_;
    const absl::Cleanup leave = [&] { --running_; };
    Exchange call(engine_, [&] { return CheckWanted(context, start); });
    absl::Status status;
    try {
      status = draining_ ? absl::UnavailableError("the daemon is shutting down; try another")
                         : handle(call);
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("the host is out of memory; send a smaller request");
    }
    if (status.ok()) status = call.Commit();
    const double seconds = engine::SecondsSince(start);
    if (run != nullptr) Describe(call.run(), seconds, *run);
    metrics_.Record(rpc, status.code(), seconds, call.run());
    return ToGrpc(status);
  }

  engine::Engine& engine_;
  metrics::Metrics& metrics_;
  std::atomic<int> running_ = 0;
  std::atomic<bool> draining_ = false;
};

class GrpcServer final : public Server {
 public:
  GrpcServer(engine::Engine& engine, metrics::Metrics& metrics) : service_(engine, metrics) {}

  absl::Status Listen(const std::string& address, int64_t max_message_bytes) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(&service_);
    builder.SetMaxReceiveMessageSize(static_cast<int>(max_message_bytes));
    // Two daemons on one port would split the callers between different weights.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kMinPingMillis);
    // Tensors barely compress, while a small compressed request could cost much memory.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen on ", Quoted(address)));
    }
    server_->GetHealthCheckService()->SetServingStatus(v1::QuantService::service_full_name(), true);
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  // gRPC's own grace period would close the port at once, so that probes see no NOT_SERVING, and
  // would wait in vain for streams that watch the health.
  bool Drain(std::chrono::duration<double> patience) override {
    service_.RefuseNewCalls();
    server_->GetHealthCheckService()->Shutdown();
    const auto deadline = engine::Clock::now() + patience;
    while (!service_.idle() && engine::Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    if (!service_.idle()) return false;
    server_->Shutdown(std::chrono::system_clock::now() + kFlushTime);
    server_->Wait();
    return true;
  }

 private:
  Service service_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& address,
                                                      engine::Engine& engine,
                                                      metrics::Metrics& metrics) {
  auto server = std::make_unique<GrpcServer>(engine, metrics);
  ABSL_RETURN_IF_ERROR(server->Listen(address, engine.limits().max_message_bytes));
  return server;
}

}  // namespace quantd::rpc
