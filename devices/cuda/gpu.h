#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "devices/cuda/context.h"
#include "devices/device.h"
#include "kernels/cuda/gemm/sm100/fp4_gemm.h"
#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {

// An open GPU: its stream, its limits, and the kernels of this build that run on it.
struct Gpu {
  // The options are those of DeviceOptions. Fails if the build has no code for the GPU.
  static absl::StatusOr<Gpu> Open(int ordinal, int force_capability, bool uses_memory_pools = true);

  // The same GPU and pool of memory with another stream, of lower priority.
  absl::StatusOr<Gpu> NewStream() const;

  const Kernel& KernelFor(const SlabMatrix& w, DType x_type) const;

  std::unique_ptr<Context> context;
  DeviceInfo info;
  GpuLimits limits;
  std::vector<TileKernel> tile_kernels;  // Loaded, so that no call waits for that.
  const Fp4Kernel* fp4_kernel = nullptr;
  DeviceMemory arrivals;  // For TileArgs.
};

}  // namespace quantd::cuda
