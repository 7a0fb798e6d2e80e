#include "server/metrics/gpu_sensors.h"

#include <dlfcn.h>

#include <chrono>
#include <mutex>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/log.h"

namespace quantd::metrics {
namespace {

constexpr std::chrono::milliseconds kDriverPatience(500);

// The little of NVML's interface that we use, so that no build needs its header.
class Nvml {
 public:
  using Gpu = void*;
  struct Utilization {
    unsigned gpu_percent;
    unsigned memory_percent;
  };
  static constexpr int kDieSensor = 0;

  Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)) {
    const std::string reason = library_ == nullptr ? dlerror() : "NVML does not start";
    if (Call("nvmlInit_v2")) return;
    library_ = nullptr;
    Log(LogLevel::kWarning, "no_gpu_metrics",
        {{"message", absl::StrCat(reason,
                                  "; it comes with the driver, and a container needs `utility` in "
                                  "NVIDIA_DRIVER_CAPABILITIES")}});
  }

  // False if the function is missing or fails.
  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    void* function = library_ == nullptr ? nullptr : dlsym(library_, name);
    return function != nullptr &&
           reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

 private:
  void* library_;
};

std::string NvmlUuid(std::string_view hex) {
  return absl::StrCat("GPU-", hex.substr(0, 8), "-", hex.substr(8, 4), "-", hex.substr(12, 4), "-",
                      hex.substr(16, 4), "-", hex.substr(20));
}

}  // namespace

GpuReadings ReadGpuSensors(std::string_view uuid) {
  static std::timed_mutex mutex;
  GpuReadings readings;
  if (uuid.size() != 32) return readings;
  const std::unique_lock lock(mutex, kDriverPatience);
  if (!lock.owns_lock()) return readings;
  static const Nvml kNvml;
  Nvml::Gpu gpu = nullptr;
  if (!kNvml.Call("nvmlDeviceGetHandleByUUID", NvmlUuid(uuid).c_str(), &gpu)) return readings;
  if (Nvml::Utilization use{}; kNvml.Call("nvmlDeviceGetUtilizationRates", gpu, &use)) {
    readings.busy_share = use.gpu_percent / 100.0;
    readings.memory_busy_share = use.memory_percent / 100.0;
  }
  unsigned value = 0;
  if (kNvml.Call("nvmlDeviceGetPowerUsage", gpu, &value)) readings.power_watts = value / 1000.0;
  if (kNvml.Call("nvmlDeviceGetEnforcedPowerLimit", gpu, &value)) {
    readings.power_limit_watts = value / 1000.0;
  }
  if (kNvml.Call("nvmlDeviceGetTemperature", gpu, Nvml::kDieSensor, &value)) {
    readings.temperature_celsius = value;
  }
  return readings;
}

}  // namespace quantd::metrics
