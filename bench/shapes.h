// The sizes that the benchmark times.

#pragma once

#include <cstdint>
#include <vector>

namespace quantd::bench {

struct Size {
  int64_t n = 0;
  int64_t k = 0;
  std::vector<int64_t> token_counts;
};

// Eight layers of real models, with numbers of tokens that fill no tile.
std::vector<Size> RealLayers();
// Five large layers, with powers of two.
std::vector<Size> LargeLayers();
// Layers of many real models, whole or split over up to four GPUs, with six numbers of tokens from
// 1 to 1000. The same seed draws the same.
std::vector<Size> DrawLayers(uint64_t seed, int count);

}  // namespace quantd::bench
