#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "ops/chain_call.h"
#include "server/engine/residency.h"

namespace quantd::engine {

// Adds the times of `part` to `total`, which also gets its kernel.
void Add(const Trace& part, Trace& total);

// A checked Gemm whose weights are on a device.
struct GemmWork {
  const Lease& lease;              // A replica for each product of `plan`.
  const ChainCall& plan;           // With at least one row.
  Placement* placement = nullptr;  // For its results, unless it is merged with others.
};

// Runs Gemm calls on their callers' threads. A call that gets its turn takes along those that wait
// for the same weights with the same options, and runs all their rows as one GEMM. So no call ever
// waits for others to arrive, and batches grow only while the device is busy. Calls are merged only
// where the device promises each row the bits that it would get alone.
//
// Handing the turn to a sleeping thread idles the device for longer than a small GEMM takes. So
// where many brief calls wait that cannot be merged, one thread runs several in a row. Thread-safe.
class Batcher {
 public:
  // With `max_rows` of 0 or 1, nothing is merged.
  Batcher(Residency& residency, int64_t max_rows) : residency_(residency), max_rows_(max_rows) {}

  // One call. `call`, and what `work` refers to, must outlive it.
  class Job : TurnQueue::Batchable {
   public:
    Job(Batcher& batcher, const GemmWork& work, Call& call);

    // As for a TurnQueue::Ticket, with Finish in the place of Await.
    bool Join(std::function<void()> on_due) { return turn_->Join(call_, std::move(on_due)); }
    // Whether another call has done its work, so that Finish will not block.
    bool is_done() const { return turn_->served() && result_; }
    // The result has the rows of x, but not necessarily its leading extents.
    absl::StatusOr<ChainResult> Finish();

   private:
    friend class Batcher;

    Batcher& batcher_;
    const GemmWork work_;
    Call& call_;
    DeviceQueue& queue_;
    int64_t most_rows_ = 0;  // Of a batch that it is in. 0 if it must run alone.
    const bool is_brief_;
    // Whoever has the turn fills in the next three.
    std::optional<absl::StatusOr<ChainResult>> result_;
    Trace trace_;
    int batch_calls_ = 1;
    std::optional<TurnQueue::Ticket> turn_;
  };

 private:
  // Runs `job`, which has the turn, and perhaps some that wait.
  void UseTurn(Job& job);
  // Runs `job` with whatever can be merged with it. Returns false if others were merged with it.
  bool RunBatch(DeviceQueue& queue, TurnQueue::Ticket& turn, Job& job, const Call& call);
  absl::StatusOr<ChainResult> Execute(DeviceQueue& queue, const Lease& lease, const ChainCall& plan,
                                      const Call& call, CheckWanted wanted, Trace& trace);
  // `call` is that of the last job.
  absl::Status RunMerged(DeviceQueue& queue, std::span<Job* const> batch, int64_t rows,
                         const Call& call);

  Residency& residency_;
  const int64_t max_rows_;
};

}  // namespace quantd::engine
