#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/context.h"
#include "kernels/device.h"
#include "kernels/sm100/fp4_gemm.h"
#include "kernels/sm80/plan.h"

namespace quantd::cuda {

// An open GPU: its stream, its limits, and the kernels of this build that run on it.
struct Gpu {
  // `force_capability` is as in DeviceOptions. Fails if the build has no code for the GPU.
  static absl::StatusOr<Gpu> Open(int ordinal, int force_capability);

  std::unique_ptr<Context> context;
  DeviceInfo info;
  GpuLimits limits;
  std::vector<WarpKernel> warp_kernels;  // Loaded, so that no call waits for that.
  const Fp4Kernel* fp4_kernel = nullptr;
  DeviceMemory arrivals;  // For WarpArgs.
};

}  // namespace quantd::cuda
