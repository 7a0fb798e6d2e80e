// MXFP4 in the form that NVFP4's decoder takes. Needs no CUDA.
//
// Float16 cannot hold the whole range of MXFP4's scales, but a row of a real matrix spans few of
// them. With one power of two taken out of each row they are e4m3 numbers, and nothing is rounded.

#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd::cuda {

struct NarrowedMxfp4 {
  Quantized matrix;  // With an e4m3 scale for every kNvfp4GroupSize inputs.
  std::vector<float> row_scales;
};

// Empty if two blocks of a row, neither all zeros, have scales more than 2^17 apart.
absl::StatusOr<std::optional<NarrowedMxfp4>> NarrowMxfp4(const Quantized& matrix);

}  // namespace quantd::cuda
