#include "tests/support/devices.h"

#include <cstdlib>
#include <map>
#include <memory>

#include "absl/base/no_destructor.h"
#include "devices/cuda/discovery.h"
#include "devices/open_devices.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "tests/support/matchers.h"

namespace quantd::testing {
namespace {

std::unique_ptr<Device> Open(const std::string& name) {
  DeviceOptions options{.devices = name};
  if (name.starts_with("gpu")) {
    if (Ok(cuda::CountGpus()) == 0) return nullptr;
    options.devices = "0";
  }
  // As in the library, whose results tests compare with this device's.
  const char* forced = std::getenv("QUANTD_FORCE_ARCH");  // NOLINT(concurrency-mt-unsafe)
  if (name == "gpu" && forced != nullptr && *forced != 0)
    options.force_capability = std::stoi(std::string(forced).substr(2));
  if (name.starts_with("gpu_as_sm")) {
    options.force_capability = std::stoi(name.substr(name.size() - 2));
    const DeviceInfo& gpu = TestDevice("gpu")->info();
    if (options.force_capability >= gpu.compute_capability) return nullptr;
  }
  if (name == "gpu_plain") {
    for (const Kernel& kernel : Kernels()) options.disabled_kernels.emplace_back(kernel.name);
  }
  options.uses_memory_pools = name != "gpu_without_pools";
  OpenedDevices opened = Ok(OpenDevices(options));
  // A kernel that was switched off would leave its tests to the plain one, and they would pass.
  if (opened.devices.front()->info().disabled_kernels != options.disabled_kernels) {
    FailUnlessOk(absl::InternalError(::testing::PrintToString(opened.notes)));
  }
  return std::move(opened.devices.front());
}

}  // namespace

std::vector<std::string> FastDeviceNames() {
  return {"cpu", "gpu", "gpu_as_sm80", "gpu_as_sm89", "gpu_plain"};
}

std::vector<std::string> TestDeviceNames() {
  std::vector<std::string> names = FastDeviceNames();
  names.emplace_back("reference");
  return names;
}

Device* TestDevice(const std::string& name) {
  // Never destroyed: the CUDA runtime may be gone by then.
  static absl::NoDestructor<std::map<std::string, std::unique_ptr<Device>>> devices;
  if (!devices->contains(name)) devices->emplace(name, Open(name));
  return devices->at(name).get();
}

void DeviceTest::SetUp() {
  if (TestDevice(GetParam()) == nullptr) GTEST_SKIP() << "no GPU for " << GetParam();
}

}  // namespace quantd::testing
