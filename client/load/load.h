// A load generator: makes calls from many threads for a while, and sums up how they went.

#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/types.h"

namespace quantd::load {

// Any number of times, in bounded memory.
class Histogram {
 public:
  void Add(double seconds);
  int64_t count() const { return count_; }
  // The least time that this share of them did not pass, to within 0.1%. 0 if there are none.
  double Quantile(double share) const;

 private:
  std::vector<int64_t> buckets_;
  int64_t count_ = 0;
};

// The parts of a call's latency, in seconds. They add up to it.
struct Split {
  double late = 0;    // From when the call was due until a caller was free to make it.
  double client = 0;  // In the client, and waiting for a core there.
  double wire = 0;    // Between the client and the daemon's handler, both ways.
  double queue = 0;
  double kernel = 0;
  double other = 0;  // The rest of the daemon's time: checks, loading and copies.
};

struct Report {
  double seconds = 0;
  Histogram latency;  // Of the calls that succeeded, and so are the two sums below.
  Split split_sum;
  int64_t batch_calls_sum = 0;
  std::map<absl::StatusCode, int64_t> failures;
  absl::Status first_failure;
  int64_t unsent = 0;  // Calls that were due, and for which no caller was free before the end.

  double calls_per_second() const { return static_cast<double>(latency.count()) / seconds; }
};

struct Load {
  int callers = 1;
  // With 0, each caller calls again as soon as it has its answer. Otherwise calls fall due at
  // random, this many a second, however slow the answers are. Latency then counts from when a call
  // was due, so that a stall shows in every call that it held up.
  double rate = 0;
  double seconds = 1;
  const std::atomic<bool>* stop = nullptr;  // Ends the run early.
};

// `call` gets the number of its caller. Before the clock starts each caller makes one call that is
// not counted, which opens its connection. The report is added to, so that it can span rounds.
void Run(const Load& load, absl::FunctionRef<absl::StatusOr<client::RunInfo>(int caller)> call,
         Report& report);

}  // namespace quantd::load
