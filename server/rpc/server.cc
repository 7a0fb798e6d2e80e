#include "server/rpc/server.h"

#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <deque>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "formats/parallel.h"
#include "formats/status.h"
#include "server/rpc/methods.h"

namespace quantd::rpc {
namespace {

// Clients may ping this often, with or without a call, before they count as abusive.
constexpr int kMinPingMillis = 500;
// We ping a silent client this often, so that the streams of one that has vanished end.
constexpr int kKeepAliveMillis = 60'000;
// For gRPC's own needs, beside the bytes of requests that have arrived in part.
constexpr int64_t kTransportBytes = 256 << 20;
// After the last handler has returned, replies get this long to leave.
constexpr std::chrono::seconds kFlushTime(1);

// The methods of one service, each as a stream of bytes in both directions.
class RawService final : public grpc::Service {
 public:
  Stream::Ask Add(const Method& method) {
    const std::string& path =
        paths_.emplace_back(absl::StrCat("/", method.service, "/", method.name));
    AddMethod(new grpc::internal::RpcServiceMethod(
        path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, /*handler=*/nullptr));
    const int index = static_cast<int>(paths_.size()) - 1;
    MarkMethodRaw(index);
    return [this, index](grpc::ServerContext* context, Stream::Wire* wire,
                         grpc::ServerCompletionQueue* queue, void* tag) {
      RequestAsyncBidiStreaming(index, context, wire, queue, queue, tag);
    };
  }

 private:
  std::deque<std::string> paths_;
};

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(const Backend& backend) : backend_(backend) {}

  ~GrpcServer() override {
    if (server_ != nullptr) {
      server_->Shutdown(std::chrono::system_clock::now() + kFlushTime);
      streams_->AwaitEmpty();
    }
    queue_->Shutdown();
    pollers_.reset();
    server_.reset();
  }

  absl::Status Listen(const std::string& address) {
    grpc::ServerBuilder builder;
    Configure(builder);
    builder.AddListeningPort(address, backend_.credentials.ForGrpc(), &port_);
    for (const Method& method : Methods()) {
      listeners_.push_back({method, services_[method.service].Add(method)});
    }
    for (auto& [name, service] : services_) builder.RegisterService(&service);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    pollers_.emplace(*queue_, backend_.options.busy_poll, HostThreadCount());
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen on ", Quoted(address)));
    }
    streams_.emplace(backend_, *queue_, *pollers_);
    for (const Listener& listener : listeners_) AcceptNext(listener);
    return absl::OkStatus();
  }

  int port() const override { return port_; }
  void CancelStalled() override { streams_->CancelStalled(); }
  void EndStreams() override { streams_->AnnounceDrain(); }

 private:
  struct Listener {
    Method method;
    Stream::Ask ask;
  };

  void Configure(grpc::ServerBuilder& builder) const {
    const int64_t max_message_bytes = backend_.engine.limits().max_message_bytes;
    builder.SetMaxReceiveMessageSize(static_cast<int>(max_message_bytes));
    grpc::ResourceQuota quota;
    quota.Resize(backend_.options.max_request_bytes + 2 * max_message_bytes + kTransportBytes);
    builder.SetResourceQuota(quota);
    // Two daemons on one port would split the callers between different weights.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMillis);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kMinPingMillis);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // Tensors barely compress, while a small compressed request could cost much memory.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  }

  Task AcceptNext(const Listener& listener) {
    const std::shared_ptr<Stream> stream = streams_->Add();
    const bool came = co_await stream->Accept(listener.ask);
    stream->Accepted(came);
    if (!came) co_return;
    AcceptNext(listener);
    listener.method.serve(stream, listener.method.name);
  }

  const Backend& backend_;
  int port_ = 0;
  std::map<std::string_view, RawService> services_;
  std::deque<Listener> listeners_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Pollers> pollers_;
  std::optional<StreamTable> streams_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& address,
                                                      const Backend& backend) {
  auto server = std::make_unique<GrpcServer>(backend);
  ABSL_RETURN_IF_ERROR(server->Listen(address));
  return server;
}

}  // namespace quantd::rpc
