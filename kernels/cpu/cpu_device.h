#pragma once

#include <memory>
#include <string>

#include "kernels/device.h"

namespace quantd {

// A device that computes on all the CPUs of the host.
std::unique_ptr<Device> MakeCpuDevice(std::string name = "cpu");

}  // namespace quantd
