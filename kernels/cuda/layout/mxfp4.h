// MXFP4 in the forms that tensor cores' decoders take. Needs no CUDA.
//
// Float16 cannot hold the whole range of MXFP4's scales, but a row of a real matrix spans few of
// them. With one power of two taken out of each row they are e4m3 numbers, and nothing is rounded.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "kernels/cuda/layout/mxfp4_range.h"

namespace quantd::cuda {

struct NarrowedMxfp4 {
  Quantized matrix;  // With e4m3 scales.
  std::vector<float> row_scales;
};

// By how many powers of two the scales of a row differ at most, leaving out blocks of zeros. It is
// 0 for another scheme.
int Mxfp4ScaleSpread(const Quantized& matrix);

// For a matrix without experts, whose spread is within the range's.
absl::StatusOr<NarrowedMxfp4> NarrowMxfp4(const Quantized& matrix, const Mxfp4Range& range);

}  // namespace quantd::cuda
