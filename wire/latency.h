// What both ends of a call do to keep threads from having to wake one another.

#pragma once

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "absl/functional/function_ref.h"
#include "formats/parallel.h"

namespace quantd::wire {

// Makes gRPC read and write sockets on the threads that wait for them, and not on those of its
// EventEngine. It must come before the process uses gRPC or starts a thread. A GRPC_EXPERIMENTS
// that is set already wins. Nothing but speed depends on this.
inline void KeepGrpcOnOurThreads() {
  setenv("GRPC_EXPERIMENTS",
         "-event_engine_client,-event_engine_listener,-event_engine_dns,-event_engine_callback_cq,"
         "-event_engine_for_all_other_endpoints",
         /*overwrite=*/0);
}

// How many threads of this process may spin at once: none unless there are cores to spare.
inline int MaxSpinners() { return HostThreadCount() / 4; }

// Calls `done` until it says so, for at most `time`. False if it never did, or if it was not asked
// because too many threads are spinning.
inline bool SpinUntil(std::chrono::nanoseconds time, absl::FunctionRef<bool()> done) {
  static std::atomic<int> spinners = 0;
  bool result = false;
  if (++spinners <= MaxSpinners()) {
    // Where no core is idle, the other end is woken onto this one, and must not wait out the spin.
    constexpr std::chrono::microseconds kYieldAfter(50);
    const auto start = std::chrono::steady_clock::now();
    for (auto now = start; !result && now - start < time; now = std::chrono::steady_clock::now()) {
      if (now - start > kYieldAfter) std::this_thread::yield();
      result = done();
    }
  }
  --spinners;
  return result;
}

}  // namespace quantd::wire
