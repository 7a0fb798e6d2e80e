#include "devices/cuda/pinning.h"

#include <cuda_runtime_api.h>

#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>

#include "absl/base/no_destructor.h"
#include "absl/functional/function_ref.h"

namespace quantd::cuda {
namespace {

struct PinnedRanges {
  std::mutex mutex;
  std::map<uintptr_t, uintptr_t> ends;  // By their starts.
};

PinnedRanges& AllPinned() {
  static absl::NoDestructor<PinnedRanges> ranges;
  return *ranges;
}

bool SucceedsOn(int ordinal, absl::FunctionRef<cudaError_t()> step) {
  const bool succeeded = cudaSetDevice(ordinal) == cudaSuccess && step() == cudaSuccess;
  if (!succeeded) cudaGetLastError();
  return succeeded;
}

}  // namespace

std::shared_ptr<const void> PinHostMemory(int ordinal, std::span<std::byte> memory) {
  const auto start = reinterpret_cast<uintptr_t>(memory.data());
  const bool registered = SucceedsOn(ordinal, [&] {
    return cudaHostRegister(memory.data(), memory.size(),
                            cudaHostRegisterPortable | cudaHostRegisterMapped);
  });
  if (!registered) return nullptr;
  std::shared_ptr<const void> pin(memory.data(), [ordinal, start](void* data) {
    {
      const std::scoped_lock lock(AllPinned().mutex);
      AllPinned().ends.erase(start);
    }
    SucceedsOn(ordinal, [&] { return cudaHostUnregister(data); });
  });
  void* on_gpu = nullptr;
  SucceedsOn(ordinal, [&] { return cudaHostGetDevicePointer(&on_gpu, memory.data(), 0); });
  if (on_gpu != memory.data()) return nullptr;
  const std::scoped_lock lock(AllPinned().mutex);
  AllPinned().ends[start] = start + memory.size();
  return pin;
}

bool IsPinned(std::span<const std::byte> bytes) {
  const auto start = reinterpret_cast<uintptr_t>(bytes.data());
  PinnedRanges& ranges = AllPinned();
  const std::scoped_lock lock(ranges.mutex);
  const auto after = ranges.ends.upper_bound(start);
  return after != ranges.ends.begin() && start + bytes.size() <= std::prev(after)->second;
}

}  // namespace quantd::cuda
