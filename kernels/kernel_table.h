// Which GPU kernel multiplies by which scheme. Pure functions, which need no GPU.

#pragma once

#include <string_view>
#include <vector>

#include "formats/scheme.h"

namespace quantd {

// One cell of the matrix of schemes by architectures.
struct KernelSupport {
  Preset preset;
  Sparsity sparsity;
  int compute_capability;
  std::string_view kernel;
  bool native;           // False if activations are widened to float16.
  bool run_on_hardware;  // False if the code was only compiled for this architecture.
};

std::vector<KernelSupport> SupportMatrix();

}  // namespace quantd
