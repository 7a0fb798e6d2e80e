// The order of top-k, for host and GPU alike: NaN first, so that none is hidden, then falling
// values, and among equal ones rising indices. The two zeros are equal.

#pragma once

#include <cstdint>

#include "formats/minifloat.h"

namespace quantd {

// Greater is better. The keys of a row are all different, and all above 0.
using RankKey = uint64_t;

QUANTD_HD RankKey RankKeyOf(float value, uint32_t index) {
  const uint32_t bits = IsNan(value) ? FloatToBits(QuietNan()) : FloatToBits(value + 0.0F);
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
  return RankKey{ordered} << 32 | ~index;
}

QUANTD_HD float ValueOfKey(RankKey key) {
  const auto ordered = static_cast<uint32_t>(key >> 32);
  return BitsToFloat((ordered >> 31) != 0 ? ordered & 0x7FFFFFFF : ~ordered);
}

QUANTD_HD uint32_t IndexOfKey(RankKey key) { return ~static_cast<uint32_t>(key); }

}  // namespace quantd
