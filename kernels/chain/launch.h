// The GPU kernels around the GEMMs of a call. Pointers are to memory that the device can reach, and
// each function only enqueues.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/dtype.h"
#include "kernels/activation.h"
#include "kernels/rank_key.h"

namespace quantd::cuda {

// Where a kernel goes, and whether it may start under the one ahead of it; that needs sm90.
struct Queue {
  cudaStream_t stream;
  bool starts_early;

  template <typename... Parameters, typename... Arguments>
  cudaError_t Launch(void (*kernel)(Parameters...), dim3 grid, int threads,
                     const Arguments&... arguments) const {
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                              .val = {.programmaticStreamSerializationAllowed = 1}};
    const cudaLaunchConfig_t config{grid, dim3(threads), 0, stream, &early, starts_early ? 1U : 0U};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }
};

// join.cu

inline constexpr int kMostJoined = 16;

// The products of a layer, each [m, widths[i]], and what it yields, [m, columns].
struct JoinArgs {
  const void* products[kMostJoined] = {};
  int widths[kMostJoined] = {};
  DType dtype = DType::kFloat16;
  Activation activation = Activation::kNone;
  int m = 0;
  int columns = 0;
  void* out = nullptr;
};
cudaError_t Join(const JoinArgs& args, const Queue& queue);

// top_k.cu

inline constexpr int kMostRanked = 1024;

// One range of the columns of y, which come in order.
struct RankArgs {
  const float* scores = nullptr;  // [m, columns]
  DType dtype = DType::kFloat16;  // Of `values`.
  int m = 0;
  int columns = 0;
  int first_column = 0;
  int k = 0;
  RankKey* scratch = nullptr;  // Of RankScratchBytes.
  RankKey* best = nullptr;     // [m, k], from one range to the next.
  // [m, k] each; null but for the last range.
  void* values = nullptr;
  int64_t* indices = nullptr;
};
int64_t RankScratchBytes(int64_t m, int64_t columns);
cudaError_t Rank(const RankArgs& args, const Queue& queue);

// mail.cu

// What Fetch leaves in device memory for Deliver.
struct MailState {
  uint64_t started_ns;
  uint64_t fetched_ns;
  uint32_t delivered_blocks;  // 0 between calls.
};

// What Deliver writes to the host last, in one piece.
struct alignas(16) Receipt {
  uint32_t copy_in_ns;
  uint32_t kernel_ns;
  uint32_t copy_out_ns;
  uint32_t delivered;  // Becomes 1.
};

// Copy from and to pinned host memory. Both sides are aligned, and have room, for multiples of 16
// bytes.
cudaError_t Fetch(void* to, const void* from, int64_t size_bytes, MailState* state,
                  cudaStream_t stream);
cudaError_t Deliver(void* to, const void* from, int64_t size_bytes, MailState* state,
                    Receipt* receipt, const Queue& queue);

// Load the kernels, so that no call waits for that.
cudaError_t LoadJoinKernels();
cudaError_t LoadRankKernels();

}  // namespace quantd::cuda
