#pragma once

#include <memory>
#include <string>

#include "kernels/device.h"

namespace quantd {

// The oracle: plain loops over the definitions in formats/, with sums in float64 or int64.
std::unique_ptr<Device> MakeReferenceDevice(std::string name = "reference");

}  // namespace quantd
