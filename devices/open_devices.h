// Finding and opening the devices of a machine.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "devices/device.h"

namespace quantd {

struct DeviceOptions {
  // "auto" is every GPU, or the CPU if there is none. Otherwise a list of "cpu", "reference" and
  // GPU numbers, such as "0,1".
  std::string devices = "auto";
  // If not 0, GPUs use the kernels and the shared-memory limit of this older compute capability.
  int force_capability = 0;
  // Names of GPU kernels to do without, as if they had failed their check.
  std::vector<std::string> disabled_kernels;
  // If false, GPUs do without memory pools, as fractional ones must.
  bool uses_memory_pools = true;
  // If true, GPUs open sooner: they check no GEMM kernel, and therefore load no weight.
  bool quantizes_only = false;
};

struct OpenedDevices {
  std::vector<std::unique_ptr<Device>> devices;  // At least one, with distinct names.
  std::vector<std::string> notes;  // Lines for the log: why the CPU, which kernel was switched off.
};

// Each GPU checks its kernels against the reference before it is returned. A GPU that is there but
// unusable is an error that names the cause.
absl::StatusOr<OpenedDevices> OpenDevices(const DeviceOptions& options);

}  // namespace quantd
