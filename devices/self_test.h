// Checks of a device against the reference, for hardware that the project's tests have never seen.

#pragma once

#include <functional>
#include <ostream>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "devices/device.h"
#include "kernels/cuda/plan/kernel_table.h"

namespace quantd {

// A GEMM of the check at start-up whose K is too short to split. Its tiles stay whole, and those
// leave a kernel by another way than the rest.
inline constexpr struct {
  int64_t m, n, k;
} kUnsplitCheck = {150, 200, 64};

// What a check drives: it loads a matrix, and gives what runs a chain of one product by that.
using Multiplier = std::function<absl::StatusOr<Tensor>(const ChainCall& call, Trace& trace)>;
using MatrixLoader = std::function<absl::StatusOr<Multiplier>(const Quantized& matrix)>;
MatrixLoader LoaderOf(Device& device);

// The short check before a kernel's first use: every kind of matrix for which such a GPU chooses
// it, on small ones with several numbers of tokens. The first dense kind is also checked with
// experts.
absl::Status CheckKernel(const Kernel& kernel, int capability,
                         std::span<const std::string> disabled, const MatrixLoader& load);

// Runs every scheme through `device` over many shapes, compares with the reference, and writes a
// report that stands on its own. True if everything agreed.
bool RunSelfTest(Device& device, std::ostream& report);

}  // namespace quantd
