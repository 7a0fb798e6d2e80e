#include "client/load/load.h"

#include <sys/prctl.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cmath>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

namespace quantd::load {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Each bucket starts 0.2% above the last.
constexpr double kLeastSeconds = 1e-8;
constexpr double kLogStep = 0.002;

// When calls fall due, in seconds from the start. Thread-safe.
class Arrivals {
 public:
  explicit Arrivals(double rate) : gaps_(rate) {}

  double Next() {
    const std::lock_guard lock(mutex_);
    return due_ += gaps_(random_);
  }

 private:
  std::mutex mutex_;
  std::mt19937_64 random_;
  std::exponential_distribution<double> gaps_;
  double due_ = 0;
};

void Record(const absl::StatusOr<client::RunInfo>& run, double late, double round_trip,
            Report& report) {
  if (!run.ok()) {
    ++report.failures[run.status().code()];
    report.first_failure.Update(run.status());
    return;
  }
  report.latency.Add(late + round_trip);
  report.batch_calls_sum += run->batch_calls;
  Split& sum = report.split_sum;
  sum.late += late;
  sum.client += round_trip - run->wire_seconds - run->total_seconds;
  sum.wire += run->wire_seconds;
  sum.queue += run->queue_seconds;
  sum.kernel += run->kernel_seconds;
  sum.other += run->total_seconds - run->queue_seconds - run->kernel_seconds;
}

}  // namespace

void Histogram::Add(double seconds) {
  const auto bucket =
      static_cast<size_t>(std::log(std::max(seconds / kLeastSeconds, 1.0)) / kLogStep);
  if (bucket >= buckets_.size()) buckets_.resize(bucket + 1);
  ++buckets_[bucket];
  ++count_;
}

double Histogram::Quantile(double share) const {
  const double rank = std::max(share * static_cast<double>(count_), 1.0);
  int64_t seen = 0;
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    seen += buckets_[bucket];
    if (static_cast<double>(seen) >= rank) {
      return kLeastSeconds * std::exp((static_cast<double>(bucket) + 0.5) * kLogStep);
    }
  }
  return 0;
}

void Run(const Load& load, absl::FunctionRef<absl::StatusOr<client::RunInfo>(int caller)> call,
         Report& report) {
  std::optional<Arrivals> arrivals;
  if (load.rate > 0) arrivals.emplace(load.rate);
  Clock::time_point start;
  std::barrier ready(load.callers, [&]() noexcept { start = Clock::now(); });
  const auto now = [&] { return Seconds(Clock::now() - start).count(); };
  const auto is_over = [&] { return now() >= load.seconds || (load.stop && *load.stop); };
  std::mutex mutex;

  const auto keep_calling = [&](int caller) {
    // By default a sleep may last 50 us too long, which is more than a call takes.
    prctl(PR_SET_TIMERSLACK, 1);
    call(caller).IgnoreError();
    ready.arrive_and_wait();
    while (!is_over()) {
      const double due = arrivals ? arrivals->Next() : now();
      while (now() < due && !is_over()) {
        std::this_thread::sleep_for(Seconds(std::min({due - now(), load.seconds - now(), 0.1})));
      }
      const double sent = arrivals ? now() : due;
      if (sent < due) break;
      const absl::StatusOr<client::RunInfo> run = call(caller);
      const double round_trip = now() - sent;
      const std::lock_guard lock(mutex);
      Record(run, sent - due, round_trip, report);
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(load.callers);
    for (int caller = 0; caller < load.callers; ++caller)
      threads.emplace_back(keep_calling, caller);
  }
  const double elapsed = now();
  report.seconds += elapsed;
  while (arrivals && arrivals->Next() < std::min(elapsed, load.seconds)) ++report.unsent;
}

}  // namespace quantd::load
