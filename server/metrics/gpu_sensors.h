// What NVML says about a GPU. That library comes with the driver, and is loaded when first needed.

#pragma once

#include <optional>
#include <string_view>

namespace quantd::metrics {

// Each is absent if the GPU does not report it. They are of the whole GPU, whoever uses it.
struct GpuReadings {
  std::optional<double> busy_share;         // Of the time lately, in which a kernel ran.
  std::optional<double> memory_busy_share;  // The same for reading or writing its memory.
  std::optional<double> power_watts;
  std::optional<double> power_limit_watts;
  std::optional<double> temperature_celsius;
};

// `uuid` is that of DeviceInfo. Without NVML there are no readings, and the log says why once.
// Thread-safe. If the driver hangs, it holds one caller, and the others get nothing.
GpuReadings ReadGpuSensors(std::string_view uuid);

}  // namespace quantd::metrics
