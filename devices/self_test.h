// Checks of a device against the reference, for hardware that the project's tests have never seen.

#pragma once

#include <ostream>

#include "absl/status/status.h"
#include "devices/device.h"
#include "kernels/cuda/plan/kernel_table.h"

namespace quantd {

// A GEMM of the check at start-up whose K is too short to split. Its tiles stay whole, and those
// leave a kernel by another way than the rest.
inline constexpr struct {
  int64_t m, n, k;
} kUnsplitCheck = {150, 200, 64};

// The short check for start-up: every kind of matrix for which `device` chooses `kernel`, on small
// ones with several numbers of tokens.
absl::Status CheckKernel(Device& device, const Kernel& kernel);

// Runs every scheme through `device` over many shapes, compares with the reference, and writes a
// report that stands on its own. True if everything agreed.
bool RunSelfTest(Device& device, std::ostream& report);

}  // namespace quantd
