#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "server/tracing/sender.h"
#include "server/tracing/settings.h"
#include "server/tracing/spans.h"

namespace quantd::tracing {

// Chooses the calls to trace, and exports them in batches on a thread of its own. No call ever
// waits for the collector: when the queue is full, its trace is dropped. Thread-safe.
class Tracer {
 public:
  Tracer(Settings settings, Sender sender);
  // Waits for the export that is under way.
  ~Tracer();

  // The place of a call with these headers, which may be empty. Nothing if it is not to be traced.
  std::optional<Context> Sample(std::string_view traceparent, std::string_view tracestate) const;
  void Record(TracedCall call);

  // Exports what is queued, and nothing later. False if the collector has not taken it within two
  // seconds of the first call of this.
  bool Stop();

  // Counted in calls, since the start.
  int64_t exported() const { return exported_; }
  int64_t dropped() const { return dropped_; }

 private:
  void Run();
  // Empty once it has stopped.
  std::vector<TracedCall> AwaitBatch();
  absl::Status Export(const std::vector<TracedCall>& batch);

  const Settings settings_;
  const Sender sender_;
  std::atomic<int64_t> exported_ = 0;
  std::atomic<int64_t> dropped_ = 0;

  std::mutex mutex_;  // Guards the next four.
  std::condition_variable changed_;
  std::deque<TracedCall> queue_;
  std::optional<engine::Clock::time_point> stop_by_;
  bool has_ended_ = false;
  std::jthread thread_;  // Last, so that it starts after the rest and stops before it.
};

}  // namespace quantd::tracing
