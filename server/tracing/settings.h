// What OpenTelemetry's standard variables ask for.

#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace quantd::tracing {

// Where traces go.
struct Collector {
  bool is_grpc = false;
  bool uses_tls = false;
  std::string authority;                       // HOST:PORT, or HOST for the scheme's usual port.
  std::string path;                            // For HTTP.
  std::map<std::string, std::string> headers;  // They may hold secrets.
  std::chrono::milliseconds timeout{10'000};
  // Paths of PEM files. Each may be empty.
  std::string certificate;
  std::string client_certificate;
  std::string client_key;

  std::string Origin() const { return (uses_tls ? "https://" : "http://") + authority; }
};

struct Settings {
  Collector collector;
  std::map<std::string, std::string> resource;  // The attributes that describe this process.
  bool follows_parent = true;                   // The caller's decision to sample wins.
  double sampled_share = 1;                     // Of all other traces.
  std::chrono::milliseconds delay{5000};        // The longest that a call waits for its export.
  int64_t max_queued_calls = 2048;
  int64_t max_batch_calls = 512;

  // Nothing if tracing is off. A failure names the variable, and quotes no header.
  static absl::StatusOr<std::optional<Settings>> FromEnvironment();
};

}  // namespace quantd::tracing
