// What the engine knows of a call, and what it reports back.

#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace quantd::engine {

using Clock = std::chrono::steady_clock;

inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Where a call ran and how long each stage took.
struct RunInfo {
  std::string device;  // Empty until the call has reached one.
  double queue_seconds = 0;
  Trace trace;
};

// One operation on behalf of one caller. The base class is a caller who waits for ever and can take
// any result.
class Call {
 public:
  virtual ~Call() = default;

  // Cancelled or DeadlineExceeded once the caller has given up.
  virtual absl::Status CheckWanted() const { return absl::OkStatus(); }

  // Told the least size of the result before it is computed. A failure ends the call.
  virtual absl::Status ExpectResult(int64_t /*elements*/, int64_t /*bytes*/) {
    return absl::OkStatus();
  }

  RunInfo& run() { return run_; }

 private:
  RunInfo run_;
};

}  // namespace quantd::engine
