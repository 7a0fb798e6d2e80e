#pragma once

#include <memory>
#include <string>
#include <vector>

#include "devices/cuda/gpu.h"

namespace quantd::cuda {

// Makes a Device of an open GPU. Each kernel that the GPU would use is checked against the
// reference first; one that fails is switched off, with a line in `notes`, and the next in the
// table takes over. `quantizes_only` is as in DeviceOptions.
absl::StatusOr<std::unique_ptr<Device>> MakeGpuDevice(Gpu gpu, const std::string& name,
                                                      std::vector<std::string>& notes,
                                                      bool quantizes_only = false);

}  // namespace quantd::cuda
