// What the rules for MXFP4 share. They differ only in when they take the next scale up.

#pragma once

#include <cstdint>

#include "formats/rules/rule.h"

namespace quantd::rules {

// The power of two that brings `largest` to between 4 and 8, or with `up` to half of that; but at
// least the smallest e8m0.
QUANTD_HD float Mxfp4Scale(float largest, bool up) {
  const int exponent = static_cast<int>(FloatToBits(largest) >> 23) - (up ? 1 : 2);
  return DecodeE8m0(static_cast<uint8_t>(exponent < 0 ? 0 : exponent));
}

QUANTD_HD GroupFit Mxfp4Fit(float scale) {
  return {{.scale = scale}, {.step = scale, .rounding = Rounding::kE2m1}};
}

}  // namespace quantd::rules
