// MXFP4 in the forms that tensor cores' decoders take. Needs no CUDA.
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
  Quantized matrix;  // With e4m3 scales.
  std::vector<float> row_scales;
};

// The powers of two that a decoder takes as scales, and how many inputs share one.
struct Mxfp4Range {
  int least_exponent;
  int greatest_exponent;
  int group_size;
};
// For NVFP4's decoder: all that e4m3 holds.
inline constexpr Mxfp4Range kMxfp4AsHalves = {-9, 8, kNvfp4GroupSize};
// For FP8 tensor cores: those under which every code is a normal e4m3 number.
inline constexpr Mxfp4Range kMxfp4AsE4m3 = {-5, 6, kMxfp4GroupSize};

// Empty if two blocks of a row, neither all zeros, have scales further apart than the range's ends.
absl::StatusOr<std::optional<NarrowedMxfp4>> NarrowMxfp4(const Quantized& matrix,
                                                         const Mxfp4Range& range);

}  // namespace quantd::cuda
