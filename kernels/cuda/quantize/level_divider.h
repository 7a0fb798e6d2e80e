#pragma once

#include <cmath>

#include "formats/host_device.h"

namespace quantd {

// Divides 16-bit floats by a step in two instructions, with a reciprocal of 48 bits. A quotient may
// be off in its last place, but never so that it rounds to another 4-bit code: it compares with any
// number of five significant bits as the correctly rounded quotient does, if nothing underflows.
struct LevelDivider {
  float reciprocal;
  float rest;

  // `reciprocal` is 1 / step, correctly rounded; or 0, which makes every quotient 0.
  QUANTD_HD static LevelDivider By(float step, float reciprocal) {
    const float remainder = fmaf(-step, reciprocal, 1);
    const float guess = remainder * reciprocal;
    return {reciprocal, fmaf(fmaf(-step, guess, remainder), reciprocal, guess)};
  }

  // A quotient of zero is +0.
  QUANTD_HD float Divide(float value) const {
    return fmaf(value, reciprocal, fmaf(value, rest, 0));
  }
};

}  // namespace quantd
