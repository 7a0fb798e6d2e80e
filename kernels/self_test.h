#pragma once

#include <ostream>

#include "kernels/device.h"

namespace quantd {

// Runs every scheme through `device` over many shapes, compares with the reference, and writes a
// report that stands on its own. True if everything agreed.
bool RunSelfTest(Device& device, std::ostream& report);

}  // namespace quantd
