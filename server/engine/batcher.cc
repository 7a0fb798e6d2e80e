#include "server/engine/batcher.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "formats/status.h"

namespace quantd::engine {
namespace {

// The rows of a batch are gathered in memory that the lane keeps.
constexpr int64_t kMostMergedBytes = 16 << 20;

// The most calls that a thread runs after its own, whose reply waits for them.
constexpr int kMostFollowers = 8;

bool SameBits(float a, float b) { return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b); }

bool SameBias(const std::optional<Tensor>& a, const std::optional<Tensor>& b) {
  if (!a || !b) return !a && !b;
  return std::memcmp(a->data(), b->data(), a->size_bytes()) == 0;
}

// Of two products with one weight.
bool SameOptions(const ChainProduct& first, const ChainProduct& second) {
  const GemmCall& a = first.call;
  const GemmCall& b = second.call;
  return first.matrix == second.matrix && a.x.dtype() == b.x.dtype() &&
         a.out_dtype == b.out_dtype && a.activations.scaling == b.activations.scaling &&
         SameBits(a.activations.static_scale, b.activations.static_scale) &&
         SameBits(a.alpha, b.alpha) && SameBias(a.bias, b.bias);
}

bool DifferInRowsAlone(const ChainCall& a, const ChainCall& b) {
  const auto same_layer = [](const ChainLayer& first, const ChainLayer& second) {
    return first.activation == second.activation &&
           std::ranges::equal(first.products, second.products, SameOptions);
  };
  return a.top_k == b.top_k && std::ranges::equal(a.layers, b.layers, same_layer);
}

bool RowsAreIndependent(const ChainCall& plan) {
  return std::ranges::none_of(plan.layers, [](const ChainLayer& layer) {
    return std::ranges::any_of(layer.products, [](const ChainProduct& product) {
      return product.call.activations.scaling == InputScaling::kPerTensor;
    });
  });
}

void Add(const Trace& part, Trace& total) {
  total.kernel = part.kernel;
  total.copy_in_seconds += part.copy_in_seconds;
  total.kernel_seconds += part.kernel_seconds;
  total.copy_out_seconds += part.copy_out_seconds;
}

absl::Status CopyIfLarge(Tensor& slice) {
  if (slice.size_bytes() <= kMostSharedBytes) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(slice, slice.Clone());
  return absl::OkStatus();
}

}  // namespace

struct Batcher::Job : Lane::Cargo {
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
  DeviceLane& lane = device.LaneForGemm(plan.m(), call.run().work);
  const int64_t most_rows = std::min({max_rows_, device.device->info().most_invariant_rows,
                                      kMostMergedBytes / (plan.x().size_bytes() / plan.m())});
  Job job{.work = work,
          .most_rows = RowsAreIndependent(plan) ? most_rows : 0,
          .is_brief = device.IsBrief(call.run().work)};
  // A second round is for a call whose batch failed, perhaps only for being large.
  for (; !job.result; job.most_rows = 0) {
    Lane::Ticket turn(lane, &job);
    ABSL_RETURN_IF_ERROR(turn.Await(call));
    if (turn.served() || !RunWithCompany(lane, turn, job, call)) continue;
    // This call waits for at most half as many as one that arrives now.
    for (int left = std::min((lane.depth() - 1) / 2, kMostFollowers); left > 0; --left) {
      auto* next = static_cast<Job*>(
          turn.TakeNext([](Lane::Cargo& cargo) { return static_cast<Job&>(cargo).is_brief; }));
      // Waking a whole batch takes long too, and is better done beside the next turn.
      if (next == nullptr || !RunWithCompany(lane, turn, *next, Call())) break;
      turn.ReleaseCompany();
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

bool Batcher::RunWithCompany(DeviceLane& lane, Lane::Ticket& turn, Job& job, const Call& call) {
  const ChainCall& plan = job.work.plan;
  std::vector<Job*> batch;
  int64_t rows = plan.m();
  if (rows < job.most_rows && lane.depth() > 1) {
    batch.reserve(lane.depth());
    turn.TakeAlong([&](Lane::Cargo& cargo) {
      Job& other = static_cast<Job&>(cargo);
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
    if (RunMerged(lane, batch, rows).ok()) return false;
  }
  job.result = Execute(lane, job.work.lease, plan, call, job.trace);
  return is_alone;
}

absl::Status Batcher::RunMerged(DeviceLane& lane, std::span<Job* const> batch, int64_t rows) {
  lane.merged_rows.clear();
  for (const Job* job : batch) {
    const std::span<const std::byte> x = job->work.plan.x().bytes();
    lane.merged_rows.insert(lane.merged_rows.end(), x.begin(), x.end());
  }
  const GemmWork& work = batch.back()->work;
  const Tensor& sample = work.plan.x();
  ABSL_ASSIGN_OR_RETURN(const Tensor x, Tensor::Wrap(sample.dtype(), {rows, sample.dim(1)},
                                                     lane.merged_rows, /*owner=*/nullptr));
  ABSL_ASSIGN_OR_RETURN(const ChainCall plan, PlanChain(work.layers, x, work.plan.top_k));
  Trace trace;
  // No single caller may end the batch.
  ABSL_ASSIGN_OR_RETURN(const ChainResult all, Execute(lane, work.lease, plan, Call(), trace));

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

absl::StatusOr<ChainResult> Batcher::Execute(DeviceLane& lane, const Lease& lease,
                                             const ChainCall& plan, const Call& call,
                                             Trace& trace) {
  Device& device = lane.handle;
  const ChainProduct& first = plan.layers.front().products.front();
  const bool is_plain = plan.layers.size() == 1 && !plan.layers.front().joins() && plan.top_k == 0;
  ChainResult result;
  const auto multiply = [&](Budget::Reservation&) -> absl::Status {
    if (is_plain) {
      ABSL_ASSIGN_OR_RETURN(result.y,
                            device.Gemm(*lease.replicas.front()->resident, first.call, trace));
      return absl::OkStatus();
    }
    std::vector<const ResidentWeight*> weights;
    weights.reserve(lease.replicas.size());
    for (const auto& replica : lease.replicas) weights.push_back(replica->resident.get());
    ABSL_ASSIGN_OR_RETURN(result, device.Chain(weights, plan, trace));
    return absl::OkStatus();
  };
  const int64_t bytes =
      is_plain ? device.GemmBytes(*first.matrix, first.call) : device.ChainBytes(plan);
  ABSL_RETURN_IF_ERROR(residency_.Operate(*lease.device, bytes, call, multiply));
  return result;
}

}  // namespace quantd::engine
