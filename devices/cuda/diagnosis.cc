#include "devices/cuda/diagnosis.h"

#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace quantd::cuda {
namespace {

// Values of cudaError_t.
constexpr int kStubLibrary = 34;
constexpr int kInsufficientDriver = 35;
constexpr int kNoDevice = 100;

std::string VersionText(int version) {
  return absl::StrCat(version / 1000, ".", version % 1000 / 10);
}

std::string Cause(const StartFailure& failure) {
  if (failure.driver_version == 0 || failure.error == kStubLibrary) {
    return "the driver's library libcuda.so.1 was not found; install the NVIDIA driver, or start "
           "the container with --gpus";
  }
  if (failure.error == kInsufficientDriver) {
    // Machine code runs on every driver of the runtime's major version.
    const int major = failure.runtime_version / 1000;
    return absl::StrCat("the driver supports CUDA ", VersionText(failure.driver_version),
                        ", and this build needs ", major, ".0 (", major >= 13 ? "R580" : "R525",
                        ") or later; upgrade the driver");
  }
  return absl::StrCat("CUDA ", VersionText(failure.runtime_version),
                      " failed to start on a driver for CUDA ", VersionText(failure.driver_version),
                      " with error ", failure.error, ", \"", failure.description,
                      "\"; check that nvidia-smi works");
}

}  // namespace

bool GpuIsPresent(const std::filesystem::path& dev, const char* visible) {
  if (visible != nullptr && (visible[0] == '\0' || visible[0] == '-')) return false;
  constexpr std::string_view kPrefix = "nvidia";
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(dev, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix) && absl::ascii_isdigit(name[kPrefix.size()])) return true;
  }
  return false;
}

absl::Status Diagnose(const StartFailure& failure) {
  const bool means_absent = failure.error == kNoDevice || failure.error == kStubLibrary ||
                            failure.error == kInsufficientDriver;
  if (means_absent && !failure.gpu_is_present) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "this machine's GPU cannot be used: ", Cause(failure), ", or pass --devices cpu"));
}

}  // namespace quantd::cuda
