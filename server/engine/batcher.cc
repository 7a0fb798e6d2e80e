#include "server/engine/batcher.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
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

Batcher::Job::Job(Batcher& batcher, const GemmWork& work, Call& call)
    : batcher_(batcher),
      work_(work),
      call_(call),
      queue_(work.lease.device->QueueForGemm(work.plan.m(), call.run().work)),
      is_brief_(work.lease.device->IsBrief(call.run().work)) {
  const ChainCall& plan = work.plan;
  if (plan.params.RowsAreIndependent()) {
    most_rows_ = std::min({batcher.max_rows_, work.lease.device->device->info().most_invariant_rows,
                           kMostMergedBytes / (plan.x.size_bytes() / plan.m())});
  }
  turn_.emplace(queue_, static_cast<Batchable*>(this));
}

absl::StatusOr<ChainResult> Batcher::Job::Finish() {
  while (true) {
    const absl::Status status = turn_->Await(call_);
    if (status.ok() && !turn_->served()) batcher_.UseTurn(*this);
    turn_.reset();
    ABSL_RETURN_IF_ERROR(status);
    if (result_) break;
    most_rows_ = 0;  // Its batch failed, perhaps only for being large.
    turn_.emplace(queue_, static_cast<Batchable*>(this));
  }

  Add(trace_, call_.run().trace);
  call_.run().batch_calls = batch_calls_;
  ABSL_ASSIGN_OR_RETURN(ChainResult result, *std::move(result_));
  if (batch_calls_ > 1) {
    ABSL_RETURN_IF_ERROR(CopyIfLarge(result.y));
    ABSL_RETURN_IF_ERROR(result.indices ? CopyIfLarge(*result.indices) : absl::OkStatus());
  }
  return result;
}

void Batcher::UseTurn(Job& job) {
  DeviceQueue& queue = job.queue_;
  TurnQueue::Ticket& turn = *job.turn_;
  if (!RunBatch(queue, turn, job, job.call_)) return;
  // Runs some brief calls on this thread. Half the queue at most, which bounds the delay to its own
  // reply.
  for (int left = std::min((queue.depth() - 1) / 2, kMostFollowers); left > 0; --left) {
    auto* next = static_cast<Job*>(turn.TakeNext(
        [](TurnQueue::Batchable& batchable) { return static_cast<Job&>(batchable).is_brief_; }));
    // Stops after a merged batch, so that waking its callers overlaps with the next turn.
    if (next == nullptr || !RunBatch(queue, turn, *next, Call())) break;
    turn.ReleaseBatch();
  }
}

bool Batcher::RunBatch(DeviceQueue& queue, TurnQueue::Ticket& turn, Job& job, const Call& call) {
  const ChainCall& plan = job.work_.plan;
  std::vector<Job*> batch;
  int64_t rows = plan.m();
  if (rows < job.most_rows_ && queue.depth() > 1) {
    batch.reserve(queue.depth());
    turn.TakeAlong([&](TurnQueue::Batchable& batchable) {
      Job& other = static_cast<Job&>(batchable);
      const ChainCall& other_plan = other.work_.plan;
      if (rows + other_plan.m() > other.most_rows_ || !DifferInRowsAlone(plan, other_plan)) {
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
  const PlacementScope scope(job.work_.placement);
  job.result_ =
      Execute(queue, job.work_.lease, plan, call, [&] { return call.CheckWanted(); }, job.trace_);
  return is_alone;
}

absl::Status Batcher::RunMerged(DeviceQueue& queue, std::span<Job* const> batch, int64_t rows,
                                const Call& call) {
  queue.merged_rows.clear();
  for (const Job* job : batch) {
    const std::span<const std::byte> x = job->work_.plan.x.bytes();
    queue.merged_rows.insert(queue.merged_rows.end(), x.begin(), x.end());
  }
  const GemmWork& work = batch.back()->work_;
  ChainCall plan = work.plan;
  plan.y_shape = {rows, plan.y_shape.back()};
  ABSL_ASSIGN_OR_RETURN(plan.x, Tensor::Wrap(plan.x.dtype(), {rows, plan.x.dim(1)},
                                             queue.merged_rows, /*owner=*/nullptr));
  for (const auto member : {&ChainCall::expert_ids, &ChainCall::expert_weights}) {
    if (!(plan.*member)) continue;
    std::vector<Tensor> parts;
    for (const Job* job : batch) parts.push_back(*(job->work_.plan.*member));
    ABSL_ASSIGN_OR_RETURN(plan.*member, Concatenate(parts));
  }
  // Not in a caller's memory, where it would see the rows of the others.
  const PlacementScope scope(&work.lease.device->results);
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
    const int64_t count = job->work_.plan.m();
    ChainResult own{all.y.Rows(first, count)};
    if (all.indices) own.indices = all.indices->Rows(first, count);
    job->trace_ = trace;
    job->batch_calls_ = static_cast<int>(batch.size());
    job->result_ = std::move(own);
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
    absl::InlinedVector<const ResidentWeight*, 1> weights;
    weights.reserve(lease.replicas.size());
    for (const auto& replica : lease.replicas) weights.push_back(replica->resident.get());
    ABSL_ASSIGN_OR_RETURN(result, device.Chain(weights, plan, wanted, trace));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(residency_.Operate(*lease.device, device.ChainBytes(plan), call, multiply));
  return result;
}

}  // namespace quantd::engine
