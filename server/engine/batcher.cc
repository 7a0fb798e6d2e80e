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

// Whoever has the turn fills in the rest.
struct Batcher::Job : Lane::Cargo {
  const GemmWork& work;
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
  const bool may_merge = plan.m() < most_rows && RowsAreIndependent(plan);

  Job job{.work = work};
  // A second round is for a call whose batch failed, perhaps only for being large.
  for (bool merges = may_merge; !job.result; merges = false) {
    Lane::Ticket turn(lane, merges ? &job : nullptr);
    ABSL_RETURN_IF_ERROR(turn.Await(call));
    if (turn.served()) continue;
    std::vector<Job*> batch;
    int64_t rows = plan.m();
    if (merges) {
      batch.reserve(most_rows);
      turn.TakeAlong([&](Lane::Cargo& cargo) {
        Job& other = static_cast<Job&>(cargo);
        const ChainCall& other_plan = other.work.plan;
        if (rows + other_plan.m() > most_rows || !DifferInRowsAlone(plan, other_plan)) return false;
        rows += other_plan.m();
        batch.push_back(&other);
        return true;
      });
    }
    if (!batch.empty()) {
      batch.push_back(&job);
      if (RunMerged(lane, batch, rows).ok()) continue;
    }
    job.result = Execute(lane, work.lease, plan, call, job.trace);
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
