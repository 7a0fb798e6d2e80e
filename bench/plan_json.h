#pragma once

#include <nlohmann/json.hpp>

#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TilePlan, mainloop, tile_tokens, tile_panels, workers, stages,
                                   blocks, stream_k, finishes_apart, token_stages, pairing,
                                   stages_y, splits, shares_weights)

}  // namespace quantd::cuda
