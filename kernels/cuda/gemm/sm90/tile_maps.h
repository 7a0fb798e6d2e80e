#pragma once

#include <cuda.h>

namespace quantd::cuda {

// How TMA reads x and writes y, in a launch of the warpgroup mainloop.
struct TileMaps {
  CUtensorMap x[2];  // As WgmmaArgs::copies.
  CUtensorMap y;
};

}  // namespace quantd::cuda
