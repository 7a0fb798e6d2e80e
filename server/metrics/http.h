// The metrics port: /metrics for Prometheus, and /healthz and /readyz for probes.

#pragma once

#include <memory>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "server/health.h"

namespace quantd::metrics {

// Serves until it is destroyed.
class HttpServer {
 public:
  // `host` has no brackets, and port 0 picks a free one. `health` must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(
      const std::string& host, int port, absl::AnyInvocable<std::string() const> scrape,
      const Health& health);
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
};

// Asks the daemon that has that metrics port whether it is ready.
absl::Status ProbeReady(const std::string& host, int port);

}  // namespace quantd::metrics
