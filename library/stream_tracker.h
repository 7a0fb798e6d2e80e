// What the library must know of its callers' streams and graphs.
//
// Stream-K needs counters that no other running launch has. So each stream gets a set, and so does
// each stream of each capture, until its graph is destroyed. A stream also gets an event, since the
// caller may destroy it before we can ask whether a weight is still in use.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "devices/cuda/context.h"

namespace quantd::library {

// Of one GPU. Thread-safe, and never destroyed. Its methods want a CudaScope.
class StreamTracker {
 public:
  StreamTracker(std::unique_ptr<cuda::Context> context, int64_t counter_bytes);

  // Calls `enqueue`, which launches on `stream`. A graph that captures that keeps `used` alive.
  using Enqueue = absl::FunctionRef<absl::Status(uint32_t* counters, bool is_captured)>;
  absl::Status Run(cudaStream_t stream, const std::shared_ptr<const void>& used, Enqueue enqueue);

  // Waits for all that Run has enqueued so far, but for graphs.
  absl::Status Wait();

 private:
  struct Stream {
    uint64_t id;
    uint32_t* counters;
    cudaEvent_t last_work;
    int callers = 0;  // The threads that are enqueuing.
  };
  struct Capture {
    StreamTracker* tracker;
    uint64_t id;
    std::map<cudaStream_t, uint32_t*> counters;
    std::set<std::shared_ptr<const void>> used;
  };

  absl::StatusOr<uint32_t*> TakeCounters();
  absl::StatusOr<Stream*> Enter(cudaStream_t stream);
  absl::StatusOr<uint32_t*> EnterCapture(uint64_t id, cudaGraph_t graph, cudaStream_t stream,
                                         const std::shared_ptr<const void>& used);
  static void OnGraphDestroyed(void* capture);
  void EndCapture(uint64_t id);

  const int64_t counter_bytes_;
  std::mutex mutex_;  // Guards what follows.
  const std::unique_ptr<cuda::Context> context_;
  cuda::Arena memory_;
  std::vector<uint32_t*> free_counters_;
  std::list<Stream> streams_;  // The most recently used first.
  std::map<uint64_t, Capture> captures_;
};

}  // namespace quantd::library
