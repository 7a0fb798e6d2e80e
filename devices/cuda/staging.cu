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

QUANTD_HD int VectorsOf(const Transfer& transfer) {
  return static_cast<int>(CeilDiv(transfer.size_bytes, sizeof(uint4)));
}

// Past the caches, which may hold the previous call's bytes. The threads are dealt out over both,
// so that neither waits for the other's trip over the bus.
__device__ void Copy(const Transfer& first, const Transfer& second = {}) {
  const int split = VectorsOf(first);
  const int count = split + VectorsOf(second);
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    const bool is_first = i < split;
    const int place = is_first ? i : i - split;
    static_cast<uint4*>(is_first ? first.to : second.to)[place] =
        __ldcv(static_cast<const uint4*>(is_first ? first.from : second.from) + place);
  }
}

__device__ void* LoadPastCaches(void* const* address) {
  return reinterpret_cast<void*>(__ldcv(reinterpret_cast<const uint64_t*>(address)));
}

__global__ void __launch_bounds__(kThreads)
    FetchKernel(Transfer inputs, Transfer mask, void* const* destination, StagingState* state) {
  ptx::LetNextKernelStart();
  const uint64_t started = Nanoseconds();
  const bool is_first = blockIdx.x == 0 && threadIdx.x == 0;
  void* to = is_first ? LoadPastCaches(destination) : nullptr;
  Copy(inputs, mask);
  if (!is_first) return;
  state->destination = to;
  state->started_ns = started;
  state->fetched_ns = Nanoseconds();
}

__global__ void __launch_bounds__(kThreads)
    DeliverKernel(Transfer outputs, StagingState* state, Completion* completion) {
  ptx::WaitForPreviousKernel();
  const uint64_t computed = Nanoseconds();
  const uint64_t started = __ldcv(&state->started_ns);
  const uint64_t fetched = __ldcv(&state->fetched_ns);
  outputs.to = LoadPastCaches(&state->destination);
  Copy(outputs);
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

int BlocksFor(int vectors) { return std::min(CeilDiv(vectors, kThreads), kMostBlocks); }

}  // namespace

cudaError_t Fetch(Transfer inputs, Transfer mask, void* const* destination, StagingState* state,
                  cudaStream_t stream) {
  return Launcher{stream, false}.Launch(FetchKernel, BlocksFor(VectorsOf(inputs) + VectorsOf(mask)),
                                        kThreads, inputs, mask, destination, state);
}

cudaError_t Deliver(const void* from, int64_t size_bytes, StagingState* state,
                    Completion* completion, const Launcher& launcher) {
  const Transfer outputs{.from = from, .size_bytes = size_bytes};
  return launcher.Launch(DeliverKernel, BlocksFor(VectorsOf(outputs)), kThreads, outputs, state,
                         completion);
}

}  // namespace quantd::cuda
