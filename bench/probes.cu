#include "bench/probes.h"

namespace quantd::bench {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kRegisters = 65536 / (kThreads * kBlocksPerMultiprocessor);
constexpr int kLoadsAtOnce = 4;

__device__ uint32_t sink;

__global__ void __maxnreg__(kRegisters) ReadKernel(const uint4* data, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  uint32_t mix = 0;
  for (int64_t first = blockIdx.x * kThreads + threadIdx.x; first < count;
       first += kLoadsAtOnce * stride) {
    uint4 values[kLoadsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (first + i * stride < count) values[i] = __ldcg(data + first + i * stride);
    }
#pragma unroll
    for (const uint4& value : values) mix ^= value.x ^ value.y ^ value.z ^ value.w;
  }
  if (mix == 0x9E3779B9) sink = mix;  // Hardly ever, but the compiler cannot drop the loads.
}

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void PauseKernel(uint64_t nanoseconds) {
  const uint64_t end = Nanoseconds() + nanoseconds;
  while (Nanoseconds() < end) {
  }
}

__global__ void TakeKernel(uint16_t* data, const int64_t* indices, uint16_t* values) {
  values[blockIdx.x] = data[indices[blockIdx.x]];
  data[indices[blockIdx.x]] = 0xFFFF;
}

}  // namespace

cudaError_t TakeElements(uint16_t* data, const int64_t* indices, int count, uint16_t* values,
                         cudaStream_t stream) {
  TakeKernel<<<count, 1, 0, stream>>>(data, indices, values);
  return cudaGetLastError();
}

cudaError_t StreamingRead(const void* data, int64_t size_bytes, int multiprocessors,
                          cudaStream_t stream) {
  ReadKernel<<<kBlocksPerMultiprocessor * multiprocessors, kThreads, 0, stream>>>(
      static_cast<const uint4*>(data), size_bytes / 16);
  return cudaGetLastError();
}

cudaError_t Pause(double seconds, cudaStream_t stream) {
  PauseKernel<<<1, 1, 0, stream>>>(static_cast<uint64_t>(1e9 * seconds));
  return cudaGetLastError();
}

}  // namespace quantd::bench
