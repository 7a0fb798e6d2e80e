// The checks of a GPU's kernels before their first use.

#pragma once

#include <string>
#include <vector>

#include "devices/cuda/gpu.h"
#include "devices/self_test.h"

namespace quantd::cuda {

// If `kernel` fails its check, it joins the GPU's disabled ones and `notes` gets a line. It is an
// error only if nothing can take over: the GPU has faulted or is full, or the kernel is the plain
// one.
absl::Status CheckOrDisable(Gpu& gpu, const Kernel& kernel, const MatrixLoader& load,
                            std::vector<std::string>& notes);

// Straight onto the GPU's stream.
MatrixLoader LoaderOf(Gpu& gpu);

}  // namespace quantd::cuda
