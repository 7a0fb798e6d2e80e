// discovery.h for a build without CUDA.

#include "devices/cuda/diagnosis.h"
#include "devices/cuda/discovery.h"

namespace quantd::cuda {
namespace {

absl::Status NotBuilt() {
  return absl::FailedPreconditionError(
      "this machine's GPU cannot be used: quantd was built without CUDA; build it on this machine "
      "or with ./dev package, or pass --devices cpu");
}

}  // namespace

absl::StatusOr<int> CountGpus() {
  if (GpuIsPresent()) return NotBuilt();
  return 0;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int /*ordinal*/, const std::string& /*name*/,
                                                const DeviceOptions& /*options*/,
                                                std::vector<std::string>& /*notes*/) {
  return NotBuilt();
}

}  // namespace quantd::cuda
