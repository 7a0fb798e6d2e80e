#pragma once

#include <cmath>

#include "formats/host_device.h"

namespace quantd::rules {

// Whether pruning to 2:4 keeps quad[position]. The two smallest magnitudes of the four go, and
// among equals the earlier ones.
QUANTD_HD bool KeptOfFour(const float* quad, int position) {
  const float magnitude = fabsf(quad[position]);
  int beaten = 0;
  for (int other = 0; other < 4; ++other) {
    const float rival = fabsf(quad[other]);
    beaten += (other < position ? rival <= magnitude : rival < magnitude) ? 1 : 0;
  }
  return beaten >= 2;
}

}  // namespace quantd::rules
