// The gRPC server: QuantService, health and reflection on one address.

#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/rpc/request.h"

namespace quantd::rpc {

class Server {
 public:
  // Serves on `address`, HOST:PORT or unix:PATH. `backend` must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& address,
                                                       const Backend& backend);
  // Gives replies a second to leave, and then cancels every call. It waits for running handlers.
  virtual ~Server() = default;

  // The TCP port that it listens on.
  virtual int port() const = 0;

  // Cancels the streams whose callers have stalled. Call it a few times a second.
  virtual void CancelStalled() = 0;

  // Once the health says that the daemon stops, this ends each StreamGemm after its last reply.
  virtual void EndStreams() = 0;
};

}  // namespace quantd::rpc
