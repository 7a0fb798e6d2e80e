// GPUs as Devices. A build without CUDA has these functions too, and finds no GPU that it can use.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "devices/open_devices.h"

namespace quantd::cuda {

// 0 on a machine without an NVIDIA GPU. One that has a GPU but cannot use it is an error.
absl::StatusOr<int> CountGpus();

// Opens a GPU and checks its kernels. Adds a line to `notes` for each that is switched off.
absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int ordinal, const std::string& name,
                                                const DeviceOptions& options,
                                                std::vector<std::string>& notes);

}  // namespace quantd::cuda
