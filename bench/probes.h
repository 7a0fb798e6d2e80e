// The benchmark's own two kernels. Both only enqueue.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace quantd::bench {

// Reads `size_bytes`, a multiple of 16, and nothing else: the floor for a kernel that streams them.
cudaError_t StreamingRead(const void* data, int64_t size_bytes, int multiprocessors,
                          cudaStream_t stream);

// Keeps the stream busy, and the rest of the GPU idle.
cudaError_t Pause(double seconds, cudaStream_t stream);

// values[i] = data[indices[i]], of 16 bits each. Leaves NaN in their place, so that the next check
// cannot pass on what was there before.
cudaError_t TakeElements(uint16_t* data, const int64_t* indices, int count, uint16_t* values,
                         cudaStream_t stream);

}  // namespace quantd::bench
