#include "devices/cuda/runner.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "devices/cuda/packing.h"
#include "devices/cuda/pinning.h"
#include "formats/placement.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "kernels/cuda/chain/steps.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kStagedInBytes = int64_t{1} << 20;
constexpr int64_t kStagedOutBytes = int64_t{4} << 20;
// Making a graph takes as long as several calls, so one is made only for a call that has recurred.
constexpr int kRunsBeforeCapture = 3;
// Polling cannot see a fault, so after this long the driver does the waiting.
constexpr std::chrono::microseconds kLongestPoll(500);
// Each band reads all the weights again, so it must have enough rows to pay for that.
constexpr int64_t kLeastBandRows = 512;
constexpr int64_t kInputBandBytes = int64_t{8} << 20;
// After this many multiply-adds, about a millisecond's, the host waits for the GPU and asks whether
// the caller is still there.
constexpr double kUncheckedWork = 0x1p38;

int64_t BandRowsOf(const ChainCall& call, const Packing& packing) {
  // The ranges of top-k bound its memory, and it has little to copy.
  if (call.params.top_k > 0 || !call.params.RowsAreIndependent()) return call.m();
  const int64_t row_bytes = std::max(packing.x_row_bytes, packing.y_row_bytes);
  return BandRows(call.m(), row_bytes, std::max(kInputBandBytes, kLeastBandRows * row_bytes));
}

std::span<std::byte> BytesOf(Tensor& tensor) {
  return {tensor.mutable_data<std::byte>(), tensor.bytes().size()};
}

constexpr size_t kVectorBytes = 16;

// Whether Fetch can take these host bytes as they are. It reads on to the end of a vector, which is
// in the same page.
bool CanFetch(std::span<const std::byte> bytes) {
  return reinterpret_cast<uintptr_t>(bytes.data()) % kVectorBytes == 0 && IsPinned(bytes);
}

bool CanDeliver(std::span<const std::byte> bytes) {
  return bytes.size() % kVectorBytes == 0 && CanFetch(bytes);
}

}  // namespace

struct ChainRunner::PinnedStaging {
  std::byte inputs[kStagedInBytes];
  std::byte outputs[kStagedOutBytes];
  Completion completion;
  alignas(64) void* destination;
};

struct ChainRunner::Work {
  ChainWeights weights;
  const ChainCall& call;
  CheckWanted wanted;
  Packing packing;
  ChainResult result;
  DirectEnds direct;

  absl::Status AllocateResult() {
    ABSL_ASSIGN_OR_RETURN(result.y, PlacedTensor(call.params.out_dtype, call.y_shape));
    if (call.params.top_k > 0) {
      ABSL_ASSIGN_OR_RETURN(result.indices, PlacedTensor(DType::kInt64, call.y_shape));
    }
    return absl::OkStatus();
  }
};

ChainRunner::~ChainRunner() {
  cudaSetDevice(gpu_.context->ordinal());
  cudaStreamSynchronize(gpu_.context->stream());
  cudaFreeHost(staging_);
  cudaFree(staging_state_);
}

absl::Status ChainRunner::Open() {
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaMallocHost(reinterpret_cast<void**>(&staging_), sizeof(PinnedStaging)),
               "pinning host memory"));
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaMalloc(reinterpret_cast<void**>(&staging_state_), sizeof(StagingState)),
               "taking its scratch memory"));
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(staging_state_, 0, sizeof(StagingState), gpu_.context->stream()),
               "clearing memory"));
  ABSL_RETURN_IF_ERROR(ToStatus(LoadJoinKernels(), "loading a kernel"));
  return ToStatus(LoadRankKernels(), "loading a kernel");
}

int64_t ChainRunner::ExtraBytes(const ChainCall& call) {
  const Packing packing(call);
  const int64_t ranked =
      call.params.top_k > 0 ? TopKRangeRows(call.m(), call.params.layers.back().columns) : 0;
  return packing.input_bytes + packing.output_bytes + RankScratchBytes(call.m(), ranked) +
         SieveBytes(call.m(), ranked) + MostRoutingBytes(call.params, call.m());
}

absl::StatusOr<ChainResult> ChainRunner::Run(ChainWeights weights, const ChainCall& call,
                                             CheckWanted wanted, Trace& trace) {
  Work work{weights, call, wanted, Packing(call)};
  const bool is_long =
      weights.size() > 1 && static_cast<double>(call.m()) * call.params.RowWork() > kUncheckedWork;
  if (call.m() == 0) {
    ABSL_RETURN_IF_ERROR(work.AllocateResult());
  } else if (!is_long && work.packing.input_bytes <= kStagedInBytes &&
             work.packing.output_bytes <= kStagedOutBytes) {
    ABSL_RETURN_IF_ERROR(RunSmall(work, trace));
  } else {
    ABSL_RETURN_IF_ERROR(RunLarge(work, trace));
  }
  return std::move(work.result);
}

absl::Status ChainRunner::RunSmall(Work& work, Trace& trace) {
  // x and y must be alone in the blocks that the kernels move.
  const Tensor& x = work.call.x;
  const Packing& packing = work.packing;
  if (packing.extras.empty() && CanFetch(x.bytes())) {
    work.direct.x = x.bytes().data();
  } else {
    CopyBytes(staging_->inputs, x.bytes());
  }
  if (work.call.mask && CanFetch(packing.mask.bytes)) {
    work.direct.mask = packing.mask.bytes.data();
  } else if (work.call.mask) {
    CopyBytes(staging_->inputs + packing.mask.offset, packing.mask.bytes);
  }
  // Only a placed result can be pinned. Any other is allocated while the GPU works.
  const bool is_placed = HasPlacement();
  if (is_placed) {
    ABSL_RETURN_IF_ERROR(work.AllocateResult());
    work.direct.has_y = !work.result.indices && CanDeliver(work.result.y.bytes());
  }
  staging_->destination = work.direct.has_y ? work.result.y.mutable_data() : staging_->outputs;
  for (const Packing::Extra& extra : packing.extras) {
    CopyBytes(staging_->inputs + extra.offset, extra.bytes);
  }
  std::atomic_ref(staging_->completion.delivered).store(0, std::memory_order_release);
  // What was enqueued uses the weights and the staging area.
  absl::Cleanup on_failure = [this] { gpu_.context->Wait().IgnoreError(); };
  ABSL_RETURN_IF_ERROR(LaunchSmall(work, trace));
  ABSL_RETURN_IF_ERROR(is_placed ? absl::OkStatus() : work.AllocateResult());
  std::move(on_failure).Cancel();
  ABSL_RETURN_IF_ERROR(AwaitCompletion(trace));
  if (work.direct.has_y) return absl::OkStatus();
  const auto take = [this](Tensor& tensor, int64_t offset) {
    CopyBytes(tensor.mutable_data<std::byte>(),
              {staging_->outputs + offset, tensor.bytes().size()});
  };
  take(work.result.y, 0);
  if (work.result.indices) take(*work.result.indices, packing.indices_offset);
  return absl::OkStatus();
}

absl::StatusOr<const Kernel*> ChainRunner::EnqueueSmall(const Work& work) {
  Context& context = *gpu_.context;
  const Packing& packing = work.packing;
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory inputs, context.Allocate(packing.input_bytes));
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory outputs, context.Allocate(packing.output_bytes));
  const ChainParams& params = work.call.params;
  ABSL_ASSIGN_OR_RETURN(const ChainLaunch launch,
                        PlanChain(gpu_.caps, work.weights, params, work.call.m()));
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory scratch, context.Allocate(launch.scratch_bytes));
  const auto [x, mask, has_y] = work.direct;
  const Transfer of_inputs{inputs.get(), x != nullptr ? x : staging_->inputs,
                           x != nullptr ? work.call.x.size_bytes() : packing.bytes_before_mask};
  const Transfer of_mask{inputs.get() + packing.mask.offset,
                         mask != nullptr ? mask : staging_->inputs + packing.mask.offset,
                         std::ssize(packing.mask.bytes)};
  ABSL_RETURN_IF_ERROR(
      ToStatus(Fetch(of_inputs, of_mask, &staging_->destination, staging_state_, context.stream()),
               "copying to the GPU"));
  // Under PDL a GEMM may read its bias as early as its weights, before Fetch has ended. So the
  // first has PDL only if Fetch brings no bias.
  ABSL_RETURN_IF_ERROR(Enqueue(launch, work.weights, params,
                               packing.PointersIn(inputs.get(), outputs.get(), 0, work.call.m()),
                               {scratch.get(), gpu_.counters()},
                               packing.has_bias ? Pdl::kAllButFirst : Pdl::kAll, context.stream(),
                               [](double) { return absl::OkStatus(); }));
  ABSL_RETURN_IF_ERROR(
      ToStatus(Deliver(outputs.get(), has_y ? work.result.y.size_bytes() : packing.output_bytes,
                       staging_state_, &staging_->completion,
                       {context.stream(), gpu_.caps.compute_capability >= 90}),
               "copying from the GPU"));
  return &launch.last_kernel();
}

absl::Status ChainRunner::LaunchSmall(const Work& work, Trace& trace) {
  Context& context = *gpu_.context;
  const std::shared_ptr<Replay> replay =
      graphs_.Find(this, work.weights, work.call.m(), work.call.params, work.direct);
  ABSL_RETURN_IF_ERROR(context.BeginUntimed(Lifetime::kOperation));
  if (replay->capturable && replay->plain_runs == kRunsBeforeCapture) {
    replay->capturable = false;  // Where capturing fails, as on old drivers, plain launches go on.
    replay->graph = context.Capture([&] { return EnqueueSmall(work).status(); });
    ABSL_RETURN_IF_ERROR(context.BeginUntimed(Lifetime::kOperation));
  }
  trace.took_fast_path = replay->graph != nullptr;
  if (replay->graph != nullptr) {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaGraphLaunch(replay->graph, context.stream()), "multiplying"));
  } else {
    ABSL_ASSIGN_OR_RETURN(replay->kernel, EnqueueSmall(work));
    replay->capturable = replay->capturable && !context.used_pool();
    if (replay->capturable) ++replay->plain_runs;
  }
  trace.kernel = replay->kernel->name;
  return absl::OkStatus();
}

absl::Status ChainRunner::AwaitCompletion(Trace& trace) {
  const Completion& completion = staging_->completion;
  const std::atomic_ref delivered(staging_->completion.delivered);
  const auto limit = std::chrono::steady_clock::now() + kLongestPoll;
  while (delivered.load(std::memory_order_acquire) == 0) {
    if (std::chrono::steady_clock::now() < limit) continue;
    ABSL_RETURN_IF_ERROR(gpu_.context->Wait());
    break;
  }
  trace.copy_in_seconds += 1e-9 * completion.copy_in_ns;
  trace.kernel_seconds += 1e-9 * completion.kernel_ns;
  trace.copy_out_seconds += 1e-9 * completion.copy_out_ns;
  return absl::OkStatus();
}

absl::Status ChainRunner::RunLarge(Work& work, Trace& trace) {
  Context& context = *gpu_.context;
  ABSL_RETURN_IF_ERROR(work.AllocateResult());
  ABSL_RETURN_IF_ERROR(context.Begin(Lifetime::kOperation));
  TouchPages(BytesOf(work.result.y));
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory inputs, context.Allocate(work.packing.input_bytes));
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory outputs, context.Allocate(work.packing.output_bytes));
  absl::Status status = EnqueueBands(work, inputs.get(), outputs.get(), trace);
  status.Update(context.Finish(trace));  // Also after a failure, since copies may be under way.
  return status;
}

absl::Status ChainRunner::EnqueueBands(Work& work, std::byte* inputs, std::byte* outputs,
                                       Trace& trace) {
  Context& context = *gpu_.context;
  const Packing& packing = work.packing;
  const int64_t m = work.call.m();
  const int64_t band_rows = BandRowsOf(work.call, packing);
  const Order order = band_rows < m ? Order::kAside : Order::kInTurn;
  const ChainParams& params = work.call.params;
  ABSL_ASSIGN_OR_RETURN(const ChainLaunch whole,
                        PlanChain(gpu_.caps, work.weights, params, band_rows));
  ABSL_ASSIGN_OR_RETURN(const ChainLaunch last,
                        PlanChain(gpu_.caps, work.weights, params, (m - 1) % band_rows + 1));
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory scratch,
                        context.Allocate(std::max(whole.scratch_bytes, last.scratch_bytes)));
  trace.kernel = whole.last_kernel().name;
  if (order == Order::kAside) {
    ABSL_RETURN_IF_ERROR(context.Wait());  // From here on, other streams can use the two blocks.
  }
  for (const Packing::Extra& extra : packing.extras) {
    ABSL_RETURN_IF_ERROR(context.CopyIn(inputs + extra.offset, extra.bytes));
  }
  if (work.call.mask) {
    ABSL_RETURN_IF_ERROR(context.CopyIn(inputs + packing.mask.offset, packing.mask.bytes));
  }
  double unchecked = 0;
  const auto proceed = [&](double product) -> absl::Status {
    if (unchecked > kUncheckedWork) {
      unchecked = 0;
      ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(context.stream()), "multiplying"));
      ABSL_RETURN_IF_ERROR(work.wanted());
    }
    // The bands of one GEMM are paced by their copies.
    if (work.weights.size() > 1 || band_rows == m) unchecked += product;
    return absl::OkStatus();
  };
  for (int64_t row = 0; row < m; row += band_rows) {
    ABSL_RETURN_IF_ERROR(row > 0 ? work.wanted() : absl::OkStatus());
    const int64_t rows = std::min(band_rows, m - row);
    const ChainPointers pointers = packing.PointersIn(inputs, outputs, row, rows);
    const auto band_of = [&](auto bytes, int64_t row_bytes) {
      return bytes.subspan(row * row_bytes, rows * row_bytes);
    };
    ABSL_RETURN_IF_ERROR(context.CopyIn(inputs + row * packing.x_row_bytes,
                                        band_of(work.call.x.bytes(), packing.x_row_bytes), order));
    context.Enter(Stage::kKernel);
    ABSL_RETURN_IF_ERROR(Enqueue(rows == band_rows ? whole : last, work.weights, params, pointers,
                                 {scratch.get(), gpu_.counters()}, Pdl::kAllButFirst,
                                 context.stream(), proceed));
    context.Enter(Stage::kCopyOut);
    ABSL_RETURN_IF_ERROR(
        context.CopyOut(band_of(BytesOf(work.result.y), packing.y_row_bytes), pointers.y, order));
    if (row + rows < m) context.Enter(Stage::kCopyIn);
  }
  std::optional<Tensor>& indices = work.result.indices;
  return indices ? context.CopyOut(BytesOf(*indices), outputs + packing.indices_offset)
                 : absl::OkStatus();
}

}  // namespace quantd::cuda
