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
  // before it cancels them. Returns when none is left.
  virtual void Drain(std::chrono::duration<double> patience) = 0;
};

}  // namespace quantd::rpc
