// The devices whose resident weights are plain matrices in host memory.

#pragma once

#include <memory>
#include <string>

#include "devices/device.h"

namespace quantd {

// On all cores, with the widest vectors that the CPU has.
std::unique_ptr<Device> MakeCpuDevice(std::string name = "cpu");

// Plain loops on one thread, which the others are tested against.
std::unique_ptr<Device> MakeReferenceDevice(std::string name = "reference");

}  // namespace quantd
