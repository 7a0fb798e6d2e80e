#include "server/engine/batcher.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "formats/stack.h"
#include "formats/status.h"

namespace quantd::engine {
namespace {

// The rows of a batch are gathered in memory that the queue keeps.
constexpr int64_t kMostMergedBytes = 16 << 20;

// The most calls that a thread runs after its own, whose reply waits for them.
constexpr int kMostFollowers = 8;

absl::Status CopyIfLarge(Tensor& slice) {
  if (slice.size_bytes() <= kMostSharedBytes) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(slice, slice.Clone());
  return absl::OkStatus();
}

}  // namespace

void Add(const Trace& part, Trace& total) {
  total.kernel = part.kernel;
  total.copy_in_seconds += part.copy_in_seconds;
  total.kernel_seconds += part.kernel_seconds;
  total.copy_out_seconds += part.copy_out_seconds;
}

struct Batcher::Job : TurnQueue::Batchable {
  const GemmWork& work;
  int64_t most_rows;  // Of a batch that it is in. 0 if it must run alone.
  bool is_brief;
  // Whoever has the turn fills in the rest.
  std::optional<absl::StatusOr<ChainResult>> result;
  Trace trace;
  int batch_calls = 1;
};

absl::StatusOr<ChainResult> Batcher::Run(const GemmWork& work, Call& call) {
  PoolDevice& device = *work.lease.device;
  const ChainCall& plan = work.plan;
  DeviceQueue& queue = device.QueueForGemm(plan.m(), call.run().work);
  const int64_t most_rows = std::min({max_rows_, device.device->info().most_invariant_rows,
                                      kMostMergedBytes / (plan.x.size_bytes() / plan.m())});
  Job job{.work = work,
          .most_rows = plan.params.RowsAreIndependent() ? most_rows : 0,
          .is_brief = device.IsBrief(call.run().work)};
  // A second round is for a call whose batch failed, perhaps only for being large.
  for (; !job.result; job.most_rows = 0) {
    TurnQueue::Ticket turn(queue, &job);
    ABSL_RETURN_IF_ERROR(turn.Await(call));
    if (turn.served() || !RunBatch(queue, turn, job, call)) continue;
    // This call waits for at most half as many as one that arrives now.
    for (int left = std::min((queue.depth() - 1) / 2, kMostFollowers); left > 0; --left) {
      auto* next = static_cast<Job*>(turn.TakeNext(
          [](TurnQueue::Batchable& batchable) { return static_cast<Job&>(batchable).is_brief; }));
      // Waking a whole batch takes long too, and is better done beside the next turn.
      if (next == nullptr || !RunBatch(queue, turn, *next, Call())) break;
      turn.ReleaseBatch();
    }
  }

  Add(job.trace, call.run().trace);
  call.run().batch_calls = job.batch_calls;
  ABSL_ASSIGN_OR_RETURN(ChainResult result, *std::move(job.result));
  if (job.batch_calls > 1) {
    ABSL_RETURN_IF_ERROR(CopyIfLarge(result.y));
    ABSL_RETURN_IF_ERROR(result.indices ? CopyIfLarge(*result.indices) : absl::OkStatus());
  }
  return result;
}

bool Batcher::RunBatch(DeviceQueue& queue, TurnQueue::Ticket& turn, Job& job, const Call& call) {
  const ChainCall& plan = job.work.plan;
  std::vector<Job*> batch;
  int64_t rows = plan.m();
  if (rows < job.most_rows && queue.depth() > 1) {
    batch.reserve(queue.depth());
    turn.TakeAlong([&](TurnQueue::Batchable& batchable) {
      Job& other = static_cast<Job&>(batchable);
      const ChainCall& other_plan = other.work.plan;
      if (rows + other_plan.m() > other.most_rows || !DifferInRowsAlone(plan, other_plan)) {
        return false;
      }
      batch.push_back(&other);
      rows += other_plan.m();
      return true;
    });
  }
  const bool is_alone = batch.empty();
  if (!is_alone) {
    batch.push_back(&job);
    if (RunMerged(queue, batch, rows, call).ok()) return false;
  }
  const PlacementScope scope(job.work.placement);
  job.result =
      Execute(queue, job.work.lease, plan, call, [&] { return call.CheckWanted(); }, job.trace);
  return is_alone;
}

absl::Status Batcher::RunMerged(DeviceQueue& queue, std::span<Job* const> batch, int64_t rows,
                                const Call& call) {
  queue.merged_rows.clear();
  for (const Job* job : batch) {
    const std::span<const std::byte> x = job->work.plan.x.bytes();
    queue.merged_rows.insert(queue.merged_rows.end(), x.begin(), x.end());
  }
  const GemmWork& work = batch.back()->work;
  ChainCall plan = work.plan;
  plan.y_shape = {rows, plan.y_shape.back()};
  ABSL_ASSIGN_OR_RETURN(plan.x, Tensor::Wrap(plan.x.dtype(), {rows, plan.x.dim(1)},
                                             queue.merged_rows, /*owner=*/nullptr));
  for (const auto member : {&ChainCall::expert_ids, &ChainCall::expert_weights}) {
    if (!(plan.*member)) continue;
    std::vector<Tensor> parts;
    for (const Job* job : batch) parts.push_back(*(job->work.plan.*member));
    ABSL_ASSIGN_OR_RETURN(plan.*member, Concatenate(parts));
  }
  // Not in a caller's memory, where it would see the rows of the others.
  const PlacementScope scope(&work.lease.device->batch_results);
  Trace trace;
  // The batch goes on while any of its callers waits.
  const auto wanted = [&] {
    const bool others_left = std::ranges::all_of(
        batch.first(batch.size() - 1), [](const Job* job) { return job->is_abandoned.load(); });
    return others_left ? call.CheckWanted() : absl::OkStatus();
  };
  ABSL_ASSIGN_OR_RETURN(const ChainResult all,
                        Execute(queue, work.lease, plan, Call(), wanted, trace));

  int64_t first = 0;
  for (Job* job : batch) {
    const int64_t count = job->work.plan.m();
    ChainResult own{all.y.Rows(first, count)};
    if (all.indices) own.indices = all.indices->Rows(first, count);
    job->trace = trace;
    job->batch_calls = static_cast<int>(batch.size());
    job->result = std::move(own);
    first += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<ChainResult> Batcher::Execute(DeviceQueue& queue, const Lease& lease,
                                             const ChainCall& plan, const Call& call,
                                             CheckWanted wanted, Trace& trace) {
  Device& device = queue.handle;
  ChainResult result;
  const auto multiply = [&](Budget::Reservation&) -> absl::Status {
    std::vector<const ResidentWeight*> weights;
    weights.reserve(lease.replicas.size());
    for (const auto& replica : lease.replicas) weights.push_back(replica->resident.get());
    ABSL_ASSIGN_OR_RETURN(result, device.Chain(weights, plan, wanted, trace));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(residency_.Operate(*lease.device, device.ChainBytes(plan), call, multiply));
  return result;
}

}  // namespace quantd::engine
