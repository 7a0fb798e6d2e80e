#include "library/stream_tracker.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <thread>
#include <utility>

#include "formats/status.h"
#include "kernels/cuda/common/block_layout.h"

namespace quantd::library {
namespace {

using cuda::ToStatus;

constexpr int kCountersAtOnce = 64;
// Beyond so many, a new stream takes the place of an idle one.
constexpr size_t kKeptStreams = 32;

// Keeps the end of a capture from racing with the end of CUDA, when the process exits.
struct Exit {
  std::mutex mutex;
  bool has_begun = false;
} process_exit;

void WatchForExit() {
  [[maybe_unused]] static const int registered = std::atexit([] {
    const std::scoped_lock lock(process_exit.mutex);
    process_exit.has_begun = true;
  });
}

}  // namespace

StreamTracker::StreamTracker(std::unique_ptr<cuda::Context> context, int64_t counter_bytes)
    : counter_bytes_(RoundUp(counter_bytes, cuda::kBlockAlignment)), context_(std::move(context)) {}

absl::Status StreamTracker::Run(cudaStream_t stream, const std::shared_ptr<const void>& used,
                                Enqueue enqueue) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaStreamGetCaptureInfo(stream, &capture, &id, &graph), "using the stream"));
  if (capture == cudaStreamCaptureStatusInvalidated) {
    return absl::FailedPreconditionError("the stream's capture has failed; end it");
  }
  if (capture == cudaStreamCaptureStatusActive) {
    ABSL_ASSIGN_OR_RETURN(uint32_t* const counters, EnterCapture(id, graph, stream, used));
    return enqueue(counters, /*is_captured=*/true);
  }
  ABSL_ASSIGN_OR_RETURN(Stream* const known, Enter(stream));
  absl::Status status = enqueue(known->counters, /*is_captured=*/false);
  status.Update(ToStatus(cudaEventRecord(known->last_work, stream), "using the stream"));
  const std::scoped_lock lock(mutex_);
  --known->callers;
  return status;
}

absl::Status StreamTracker::Wait() {
  std::vector<cudaEvent_t> events;
  {
    const std::scoped_lock lock(mutex_);
    for (const Stream& stream : streams_) events.push_back(stream.last_work);
  }
  for (cudaEvent_t event : events) {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaEventSynchronize(event), "waiting for the GPU"));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t*> StreamTracker::TakeCounters() {
  if (free_counters_.empty()) {
    ABSL_ASSIGN_OR_RETURN(
        std::byte* const block,
        memory_.Keep<std::byte>(context_->AllocateZeros(kCountersAtOnce * counter_bytes_)));
    ABSL_RETURN_IF_ERROR(context_->Wait());
    for (int i = 0; i < kCountersAtOnce; ++i) {
      free_counters_.push_back(reinterpret_cast<uint32_t*>(block + i * counter_bytes_));
    }
  }
  uint32_t* counters = free_counters_.back();
  free_counters_.pop_back();
  return counters;
}

absl::StatusOr<StreamTracker::Stream*> StreamTracker::Enter(cudaStream_t stream) {
  unsigned long long id = 0;
  ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamGetId(stream, &id), "using the stream"));
  const std::scoped_lock lock(mutex_);
  auto found = std::ranges::find(streams_, id, &Stream::id);
  if (found == streams_.end() && streams_.size() >= kKeptStreams) {
    found = std::ranges::find_if(streams_, [](const Stream& other) {
      return other.callers == 0 && cudaEventQuery(other.last_work) == cudaSuccess;
    });
  }
  if (found == streams_.end()) {
    Stream added{};
    ABSL_ASSIGN_OR_RETURN(added.counters, TakeCounters());
    ABSL_RETURN_IF_ERROR(ToStatus(
        cudaEventCreateWithFlags(&added.last_work, cudaEventDisableTiming), "making an event"));
    found = streams_.insert(streams_.end(), added);
  }
  streams_.splice(streams_.begin(), streams_, found);
  found->id = id;
  ++found->callers;
  return &*found;
}

absl::StatusOr<uint32_t*> StreamTracker::EnterCapture(uint64_t id, cudaGraph_t graph,
                                                      cudaStream_t stream,
                                                      const std::shared_ptr<const void>& used) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = captures_.try_emplace(id, Capture{this, id});
  Capture& capture = entry->second;
  if (is_new) {
    WatchForExit();
    cudaUserObject_t owner = nullptr;
    cudaError_t error =
        cudaUserObjectCreate(&owner, &capture, OnGraphDestroyed, 1, cudaUserObjectNoDestructorSync);
    if (error == cudaSuccess) {
      error = cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove);
    }
    if (error != cudaSuccess) {
      captures_.erase(entry);
      return ToStatus(error, "tying a weight to a graph");
    }
  }
  capture.used.insert(used);
  if (!capture.counters.contains(stream)) {
    ABSL_ASSIGN_OR_RETURN(uint32_t* const counters, TakeCounters());
    capture.counters[stream] = counters;
  }
  return capture.counters[stream];
}

// CUDA calls this once the graph and all its launches are gone, on a thread that must not call
// CUDA.
void StreamTracker::OnGraphDestroyed(void* capture) try {
  const Capture& ended = *static_cast<const Capture*>(capture);
  std::thread([tracker = ended.tracker, id = ended.id] {
    const std::scoped_lock lock(process_exit.mutex);
    if (!process_exit.has_begun) tracker->EndCapture(id);
  }).detach();
} catch (const std::system_error& error) {
  std::fprintf(stderr, "quantd: the weights of a destroyed graph stay: %s\n", error.what());
}

void StreamTracker::EndCapture(uint64_t id) {
  decltype(captures_)::node_type ended;  // Its weights wait for this tracker, so they go last.
  const std::scoped_lock lock(mutex_);
  ended = captures_.extract(id);
  for (const auto& [stream, counters] : ended.mapped().counters) free_counters_.push_back(counters);
}

}  // namespace quantd::library
