// The gRPC server: QuantService, health and reflection on one address.

#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace quantd::rpc {

class Server {
 public:
  // Serves on `address`, HOST:PORT or unix:PATH. `engine` and `metrics` must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& address,
                                                       engine::Engine& engine,
                                                       metrics::Metrics& metrics);
  virtual ~Server() = default;

  // The TCP port that it listens on.
  virtual int port() const = 0;

  // Reports NOT_SERVING, refuses new calls with UNAVAILABLE, and gives the running ones `patience`
  // to finish. If they do not, it returns false, and the process must end without destroying the
  // server or the engine: a running kernel cannot be cancelled.
  virtual bool Drain(std::chrono::duration<double> patience) = 0;
};

}  // namespace quantd::rpc
