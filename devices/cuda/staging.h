// The first and last kernel of a small call.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/launch.h"

namespace quantd::cuda {

// What Fetch leaves in device memory for Deliver.
struct StagingState {
  void* destination;
  uint64_t started_ns;
  uint64_t fetched_ns;
  uint32_t delivered_blocks;  // 0 between calls.
};

// What Deliver writes to the host last, in one piece.
struct alignas(16) Completion {
  uint32_t copy_in_ns;
  uint32_t kernel_ns;
  uint32_t copy_out_ns;
  uint32_t delivered;  // Becomes 1.
};

// Bytes on their way from pinned host memory. Here and in Deliver, both sides are aligned, and have
// room, for multiples of 16 bytes.
struct Transfer {
  void* to = nullptr;
  const void* from = nullptr;
  int64_t size_bytes = 0;
};

// `mask` may be empty. `destination` is in pinned memory, and says where Deliver is to write, so
// that one graph serves for any place.
cudaError_t Fetch(Transfer inputs, Transfer mask, void* const* destination, StagingState* state,
                  cudaStream_t stream);
cudaError_t Deliver(const void* from, int64_t size_bytes, StagingState* state,
                    Completion* completion, const Launcher& launcher);

}  // namespace quantd::cuda
