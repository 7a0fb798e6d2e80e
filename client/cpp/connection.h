// What the operations of one Client share.

#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/options.h"
#include "client/cpp/private_daemon.h"
#include "client/cpp/segments.h"
#include "client/cpp/stream_pool.h"
#include "quantd/v1/service.grpc.pb.h"

namespace quantd::client {

using Stub = v1::QuantService::Stub;

// Thread-safe.
class Connection {
 public:
  // Does not wait for the daemon. `daemon` may be null.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(std::string address,
                                                          ClientOptions options,
                                                          std::unique_ptr<PrivateDaemon> daemon);

  const std::string& address() const { return address_; }
  const ClientOptions& options() const { return options_; }
  // Each index below options().connections has a socket of its own, opened on first use.
  Stub& stub(int index = 0) const { return *stubs_[index]; }
  const std::shared_ptr<grpc::Channel>& channel(int index) const { return channels_[index]; }
  StreamPool& streams() const { return streams_; }
  Segments& segments() const { return segments_; }
  bool CannotConnect() const;
  // Whether this process is a fork of the one that opened it.
  bool IsInherited() const;

  // That of the daemon at the address. It is empty for one of release 0.1.0.
  void SetInstanceId(std::string id) const;
  // Refuses a local link to a daemon with this id, unless that is the one at the address.
  absl::Status CheckSameDaemon(const std::string& instance_id, Clock::time_point deadline) const;
  // Refuses a daemon of release 0.1.0, which would ignore `field`.
  absl::Status CheckKnows(std::string_view field) const;

  // For an operation that starts now.
  Clock::time_point NewDeadline() const;
  std::string Token() const;
  std::unique_ptr<grpc::ClientContext> NewContext(const std::string& route,
                                                  Clock::time_point deadline) const;
  // A failure of the network or of a proxy is Unavailable, whatever gRPC calls it. The message
  // names the option that would mend it.
  absl::Status ToStatus(const grpc::Status& status, const grpc::ClientContext& context) const;

  // Whether the operation on `queue` that ends next has succeeded; nothing after `deadline`.
  std::optional<bool> Await(grpc::CompletionQueue& queue, Clock::time_point deadline) const;

 private:
  Connection(std::string address, ClientOptions options, std::unique_ptr<PrivateDaemon> daemon);
  absl::Status ReadToken() const;

  const std::string address_;
  const ClientOptions options_;
  const int generation_;
  const std::unique_ptr<PrivateDaemon> daemon_;  // Before the stubs, so that it stops after them.
  std::vector<std::shared_ptr<grpc::Channel>> channels_;
  std::vector<std::unique_ptr<Stub>> stubs_;
  mutable StreamPool streams_;
  mutable Segments segments_{*this};
  mutable std::atomic<int> waiting_ = 0;  // Threads in Await.

  mutable std::mutex mutex_;  // Guards what follows.
  mutable std::string token_;
  mutable Clock::time_point token_expiry_;
  mutable std::optional<std::string> instance_id_;
};

}  // namespace quantd::client
