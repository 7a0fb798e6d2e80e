#pragma once

#include <cmath>

#include "formats/host_device.h"

namespace quantd::rules {

// Whether pruning to 2:4 keeps quad[position]. The two smallest magnitudes of the four go, and
// among equals the earlier ones.
QUANTD_HD bool KeptOfFour(const float* quad, int position) {
  const float magnitude = fabsf(quad[position]);
  const auto beats = [&](int other) {
    const float rival = fabsf(quad[other]);
    return static_cast<int>(other < position ? rival <= magnitude : rival < magnitude);
  };
  return beats(0) + beats(1) + beats(2) + beats(3) >= 2;
}

}  // namespace quantd::rules
