// Gemm and Chain of the CUDA device, from host memory to host memory. A Gemm is a chain of one.
//
//   small calls   The host writes the inputs into pinned memory, and polls that for completion.
//                 Only kernels are enqueued, with PDL, and their memory is the context's kept
//                 block. So they are alike from call to call, and are replayed as a graph.
//                 An x, mask or y in pinned memory is used where it is.
//   large calls   The rows go in bands. While one is multiplied, the next is copied in and the last
//                 out.

#pragma once

#include <cstddef>
#include <memory>

#include "devices/cuda/gpu.h"
#include "devices/cuda/graph_cache.h"
#include "devices/cuda/staging.h"
#include "kernels/cuda/chain.h"

namespace quantd::cuda {

// Used by one thread at a time.
class ChainRunner {
 public:
  ChainRunner(Gpu& gpu, GraphCache& graphs) : gpu_(gpu), graphs_(graphs) {}
  ChainRunner(const ChainRunner&) = delete;
  ChainRunner& operator=(const ChainRunner&) = delete;
  ~ChainRunner();

  absl::Status Open();

  // What Run takes besides the memory of its products and of joining them.
  static int64_t ExtraBytes(const ChainCall& call);

  absl::StatusOr<ChainResult> Run(ChainWeights weights, const ChainCall& call, CheckWanted wanted,
                                  Trace& trace);

 private:
  struct PinnedStaging;
  struct Work;

  absl::Status RunSmall(Work& work, Trace& trace);
  absl::StatusOr<const Kernel*> EnqueueSmall(const Work& work);
  absl::Status LaunchSmall(const Work& work, Trace& trace);
  absl::Status AwaitCompletion(Trace& trace);
  absl::Status RunLarge(Work& work, Trace& trace);
  absl::Status EnqueueBands(Work& work, std::byte* inputs, std::byte* outputs, Trace& trace);

  Gpu& gpu_;
  GraphCache& graphs_;
  PinnedStaging* staging_ = nullptr;
  StagingState* staging_state_ = nullptr;
};

}  // namespace quantd::cuda
