// The Prometheus metrics of the daemon. All are defined and recorded here.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "server/access/credentials.h"
#include "server/engine/engine.h"
#include "server/health.h"
#include "server/metrics/traffic.h"
#include "server/tracing/tracer.h"

namespace quantd::metrics {

// What each scrape reads. It must outlive the metrics.
struct Sources {
  const engine::Engine& engine;
  const Traffic& traffic;
  const access::Credentials& credentials;
  const Health& health;
  std::string version;
  std::map<std::string, double> limits;     // By the names of their flags, with underscores.
  const tracing::Tracer* tracer = nullptr;  // Null while tracing is off.
};

// Thread-safe.
class Metrics {
 public:
  explicit Metrics(Sources sources);
  ~Metrics();

  // Counts a finished call. `rpc` is the method's short name, in static storage. `tenant` may be
  // null.
  void Record(std::string_view rpc, const engine::Tenant* tenant, absl::StatusCode code,
              double seconds, bool slow, const engine::RunInfo& run);

  // In Prometheus's text format.
  std::string Scrape() const;

 private:
  class Calls;

  const Sources sources_;
  const std::unique_ptr<Calls> calls_;
};

}  // namespace quantd::metrics
