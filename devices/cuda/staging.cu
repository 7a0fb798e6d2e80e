// The first and last kernel of a small call. They move its bytes themselves, since a kernel starts
// sooner than a copy engine and lets its neighbours overlap with it; and they read the clock, which
// costs nothing where an event would hold up the stream.

#include <algorithm>

#include "devices/cuda/staging.h"
#include "formats/host_device.h"
#include "kernels/cuda/common/ptx.cuh"

namespace quantd::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kMostBlocks = 64;

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

// Past the caches, which may hold the previous call's bytes.
__device__ void Copy(uint4* to, const uint4* from, int count) {
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    to[i] = __ldcv(from + i);
  }
}

__global__ void __launch_bounds__(kThreads)
    FetchKernel(uint4* to, const uint4* from, int count, StagingState* state) {
  ptx::LetNextKernelStart();
  const uint64_t started = Nanoseconds();
  Copy(to, from, count);
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  state->started_ns = started;
  state->fetched_ns = Nanoseconds();
}

__global__ void __launch_bounds__(kThreads)
    DeliverKernel(uint4* to, const uint4* from, int count, StagingState* state,
                  Completion* completion) {
  ptx::WaitForPreviousKernel();
  const uint64_t computed = Nanoseconds();
  const uint64_t started = __ldcv(&state->started_ns);
  const uint64_t fetched = __ldcv(&state->fetched_ns);
  Copy(to, from, count);
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence_system();
  if (gridDim.x > 1) {
    if (atomicInc(&state->delivered_blocks, gridDim.x - 1) != gridDim.x - 1) return;
    __threadfence_system();
  }
  const auto span = [](uint64_t from_ns, uint64_t to_ns) {
    return static_cast<uint32_t>(
        std::min<uint64_t>(to_ns > from_ns ? to_ns - from_ns : 0, UINT32_MAX));
  };
  __stwt(reinterpret_cast<uint4*>(completion),
         {span(started, fetched), span(fetched, computed), span(computed, Nanoseconds()), 1});
}

int VectorsOf(int64_t size_bytes) { return static_cast<int>(CeilDiv(size_bytes, sizeof(uint4))); }
int BlocksFor(int vectors) { return std::min(CeilDiv(vectors, kThreads), kMostBlocks); }

}  // namespace

cudaError_t Fetch(void* to, const void* from, int64_t size_bytes, StagingState* state,
                  cudaStream_t stream) {
  const int count = VectorsOf(size_bytes);
  return Launcher{stream, false}.Launch(FetchKernel, BlocksFor(count), kThreads,
                                        static_cast<uint4*>(to), static_cast<const uint4*>(from),
                                        count, state);
}

cudaError_t Deliver(void* to, const void* from, int64_t size_bytes, StagingState* state,
                    Completion* completion, const Launcher& launcher) {
  const int count = VectorsOf(size_bytes);
  return launcher.Launch(DeliverKernel, BlocksFor(count), kThreads, static_cast<uint4*>(to),
                         static_cast<const uint4*>(from), count, state, completion);
}

}  // namespace quantd::cuda
