#include "devices/cuda/discovery.h"

#include <algorithm>
#include <utility>

#include "devices/cuda/diagnosis.h"
#include "devices/cuda/gpu_device.h"
#include "formats/status.h"

namespace quantd::cuda {

absl::StatusOr<int> CountGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return count;
  StartFailure failure{.error = error,
                       .description = cudaGetErrorString(error),
                       .runtime_version = CUDART_VERSION,
                       .gpu_is_present = GpuIsPresent()};
  cudaDriverGetVersion(&failure.driver_version);
  ABSL_RETURN_IF_ERROR(Diagnose(failure));
  return 0;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int ordinal, const std::string& name,
                                                const DeviceOptions& options,
                                                std::vector<std::string>& notes) {
  const auto open = [&]() -> absl::StatusOr<std::unique_ptr<Device>> {
    ABSL_ASSIGN_OR_RETURN(Gpu gpu,
                          Gpu::Open(ordinal, options.force_capability, options.uses_memory_pools));
    for (const Kernel& kernel : Kernels()) {
      if (std::ranges::count(options.disabled_kernels, kernel.name) > 0) {
        gpu.caps.disabled_kernels.emplace_back(kernel.name);
      }
    }
    return MakeGpuDevice(std::move(gpu), name, notes, options.quantizes_only);
  };
  absl::StatusOr<std::unique_ptr<Device>> device = open();
  ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat(name, " cannot be used: "), device.status()));
  return device;
}

}  // namespace quantd::cuda
