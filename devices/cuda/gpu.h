#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "devices/cuda/context.h"
#include "kernels/cuda/caps.h"

namespace quantd::cuda {

// An open GPU, and one stream of it.
struct Gpu {
  // The options are those of DeviceOptions. Fails if the build has no code for the GPU.
  static absl::StatusOr<Gpu> Open(int ordinal, int force_capability, bool uses_memory_pools = true);

  // The same GPU and pool of memory with another stream, of lower priority.
  absl::StatusOr<Gpu> NewStream() const;

  // For the Workspace of launches on this stream.
  uint32_t* counters() const { return reinterpret_cast<uint32_t*>(counter_memory.get()); }

  GpuCaps caps;
  std::unique_ptr<Context> context;
  DeviceMemory counter_memory;
};

}  // namespace quantd::cuda
