// The Prometheus metrics of the daemon. All are defined and recorded here.

#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/engine/engine.h"

namespace quantd::metrics {

// Thread-safe.
class Metrics {
 public:
  // Gauges are read from `engine` at each scrape, so it must outlive this.
  Metrics(const engine::Engine& engine, std::string_view version);
  ~Metrics();

  // Serves /metrics on HOST:PORT until this is destroyed, and returns the port. Call it once.
  absl::StatusOr<int> Serve(const std::string& address);

  // Counts a finished call. `rpc` is the method's short name, in static storage.
  void Record(std::string_view rpc, absl::StatusCode code, double seconds,
              const engine::RunInfo& run);

 private:
  class Collector;
  class Endpoint;

  std::shared_ptr<Collector> collector_;
  std::unique_ptr<Endpoint> endpoint_;
};

}  // namespace quantd::metrics
