#pragma once

#include <cstdint>

#include "kernels/cuda/plan.h"

namespace quantd::cuda {

// Roughly how many microseconds a plan takes beyond the launch. Good for ranking plans, not more.
double EstimateMicroseconds(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                            const GpuLimits& limits);

}  // namespace quantd::cuda
