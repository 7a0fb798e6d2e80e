// The open streams and local links that carry a client's Gemm calls.

#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::v1 {
class StreamGemmRequest;
class StreamGemmResponse;
}  // namespace quantd::v1

namespace quantd::client {

using Clock = std::chrono::steady_clock;

class Connection;
class GemmStream;

// A calling thread has a stream to itself until its reply has come, so no other thread need wake
// it. Thread-safe.
class StreamPool {
 public:
  explicit StreamPool(const Connection& connection);
  ~StreamPool();

  // A proxy ties a stream to one daemon. Call this if there may be several that share a store:
  // each stream then serves one route.
  void KeepRoutesApart() { keeps_routes_apart_ = true; }

  // Opens a stream now, to learn why that fails.
  absl::Status OpenOne(Clock::time_point deadline);

  enum class Outcome : uint8_t {
    kServed,
    // After these two, send the request the unary way.
    kNoStream,
    kBroke,  // The daemon may still be working on it.
  };
  Outcome Exchange(const std::string& route, const v1::StreamGemmRequest& request,
                   v1::StreamGemmResponse& reply, Clock::time_point deadline);

 private:
  struct Idle {
    std::string route;
    std::unique_ptr<GemmStream> stream;
    Clock::time_point since;
  };

  // Null if there are as many as there may be.
  absl::StatusOr<std::unique_ptr<GemmStream>> Take(const std::string& route,
                                                   Clock::time_point deadline);
  // A null `stream` gives up its place.
  void Return(const std::string& route, std::unique_ptr<GemmStream> stream);

  const Connection& connection_;
  bool keeps_routes_apart_ = false;
  std::mutex mutex_;        // Guards what follows.
  std::vector<Idle> idle_;  // The longest idle first.
  int open_ = 0;
};

}  // namespace quantd::client
