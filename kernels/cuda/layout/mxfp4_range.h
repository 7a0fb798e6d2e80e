#pragma once

#include "formats/scheme.h"

namespace quantd::cuda {

// The powers of two that a decoder of MXFP4 takes as scales, and how many inputs share one.
struct Mxfp4Range {
  int least_exponent;
  int greatest_exponent;
  int group_size;

  constexpr int spread() const { return greatest_exponent - least_exponent; }
};
// For NVFP4's decoder: all that e4m3 holds.
inline constexpr Mxfp4Range kMxfp4AsHalves = {-9, 8, kNvfp4GroupSize};
// For FP8 tensor cores: those under which every code is a normal e4m3 number.
inline constexpr Mxfp4Range kMxfp4AsE4m3 = {-5, 6, kMxfp4GroupSize};

}  // namespace quantd::cuda
