// Checks of a device against the reference, for hardware that the project's tests have never seen.

#pragma once

#include <ostream>

#include "absl/status/status.h"
#include "kernels/device.h"
#include "kernels/kernel_table.h"

namespace quantd {

// The short check for start-up: every kind of matrix for which `device` chooses `kernel`, on a
// small one with several numbers of tokens.
absl::Status CheckKernel(Device& device, const Kernel& kernel);

// Runs every scheme through `device` over many shapes, compares with the reference, and writes a
// report that stands on its own. True if everything agreed.
bool RunSelfTest(Device& device, std::ostream& report);

}  // namespace quantd
