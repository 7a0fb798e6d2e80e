#include "client/cpp/stream_pool.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "client/cpp/connection.h"
#include "formats/status.h"
#include "wire/local_link.h"

namespace quantd::client {

class GemmStream {
 public:
  virtual ~GemmStream() = default;
  // After false, the stream is of no more use.
  virtual bool Exchange(const v1::StreamGemmRequest& request, v1::StreamGemmResponse& reply,
                        Clock::time_point deadline) = 0;
};

namespace {

// Proxies allow 100 or 128 streams on a connection, and other calls need some.
constexpr int kMaxStreams = 80;
// Messages on one connection share system calls and wake-ups, which cost more than they do.
constexpr int kStreamsPerConnection = 8;
// Only a stream that has been idle this long makes way for another route's. A client that goes
// round more weights than there are streams would otherwise reopen one for every call.
constexpr std::chrono::seconds kIdleLife(10);
constexpr std::chrono::seconds kHandshakeTimeout(10);

class GrpcStream final : public GemmStream {
 public:
  GrpcStream(const Connection& connection, int stub, const std::string& route)
      : connection_(connection), context_(connection.NewContext(route, Clock::time_point::max())) {
    context_->set_initial_metadata_corked(true);  // The metadata is sent with the first request.
    stream_ = connection.stub(stub).AsyncStreamGemm(context_.get(), &queue_, nullptr);
  }

  bool Exchange(const v1::StreamGemmRequest& request, v1::StreamGemmResponse& reply,
                Clock::time_point deadline) override {
    stream_->Write(request, this);
    stream_->Read(&reply, this);
    bool good = true;
    for (int pending = 2; pending > 0;) {
      const std::optional<bool> ok =
          connection_.Await(queue_, good ? deadline : Clock::time_point::max());
      if (ok.has_value()) --pending;
      if (ok != true && std::exchange(good, false)) context_->TryCancel();
    }
    return good;
  }

 private:
  const Connection& connection_;
  grpc::CompletionQueue queue_;
  const std::unique_ptr<grpc::ClientContext> context_;  // Its destructor cancels the stream.
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::StreamGemmRequest, v1::StreamGemmResponse>>
      stream_;
};

class LocalStream final : public GemmStream {
 public:
  explicit LocalStream(std::unique_ptr<wire::LocalLink> link) : link_(std::move(link)) {}

  bool Exchange(const v1::StreamGemmRequest& request, v1::StreamGemmResponse& reply,
                Clock::time_point deadline) override {
    if (!link_->Send(request, deadline).ok()) return false;
    const absl::StatusOr<std::string_view> bytes = link_->Receive(deadline);
    return bytes.ok() && reply.ParseFromString(*bytes);
  }

 private:
  const std::unique_ptr<wire::LocalLink> link_;
};

}  // namespace

StreamPool::StreamPool(const Connection& connection) : connection_(connection) {}
StreamPool::~StreamPool() = default;

absl::StatusOr<std::unique_ptr<GemmStream>> StreamPool::Take(const std::string& route,
                                                             Clock::time_point deadline) {
  const ClientOptions& options = connection_.options();
  const bool any_will_do = !keeps_routes_apart_ || !options.local_socket.empty();
  std::unique_ptr<GemmStream> stream;
  std::unique_lock lock(mutex_);
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Idle& idle) {
    return any_will_do || idle.route == route;
  });
  if (found != idle_.rend()) {
    stream = std::move(found->stream);
    idle_.erase(std::next(found).base());
    return stream;
  }
  if (open_ == kMaxStreams) {
    if (idle_.empty() || Clock::now() - idle_.front().since < kIdleLife) return nullptr;
    stream = std::move(idle_.front().stream);  // To be closed without the lock.
    idle_.erase(idle_.begin());
    --open_;
  }
  const int stub = open_++ / kStreamsPerConnection % options.connections;
  lock.unlock();

  if (options.local_socket.empty()) return std::make_unique<GrpcStream>(connection_, stub, route);
  deadline = std::min(deadline, Clock::now() + kHandshakeTimeout);
  auto link = wire::LocalLink::Connect(options.local_socket, connection_.Token(), options.busy_poll,
                                       deadline);
  absl::Status status =
      link.ok() ? connection_.CheckSameDaemon((*link)->instance_id(), deadline) : link.status();
  if (status.ok()) return std::make_unique<LocalStream>(*std::move(link));
  Return(route, nullptr);
  return status;
}

void StreamPool::Return(const std::string& route, std::unique_ptr<GemmStream> stream) {
  const std::scoped_lock lock(mutex_);
  if (stream == nullptr) {
    --open_;
  } else {
    idle_.push_back({keeps_routes_apart_ ? route : "", std::move(stream), Clock::now()});
  }
}

absl::Status StreamPool::OpenOne(Clock::time_point deadline) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<GemmStream> stream, Take("", deadline));
  if (stream != nullptr) Return("", std::move(stream));
  return absl::OkStatus();
}

StreamPool::Outcome StreamPool::Exchange(const std::string& route,
                                         const v1::StreamGemmRequest& request,
                                         v1::StreamGemmResponse& reply,
                                         Clock::time_point deadline) {
  std::unique_ptr<GemmStream> stream = Take(route, deadline).value_or(nullptr);
  if (stream == nullptr) return Outcome::kNoStream;
  // A daemon that stops, or that has withdrawn the stream's token, ends the stream. A new call may
  // fare better.
  const bool served = stream->Exchange(request, reply, deadline) &&
                      reply.failure().code() != grpc::UNAVAILABLE &&
                      reply.failure().code() != grpc::UNAUTHENTICATED;
  if (!served) stream.reset();
  Return(route, std::move(stream));
  return served ? Outcome::kServed : Outcome::kBroke;
}

}  // namespace quantd::client
