// How long a plan should take. Only the ranking matters, so one GPU's constants serve for all.

#pragma once

#include <initializer_list>

#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {

double EstimateMicroseconds(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                            const GpuLimits& limits);

// The same for each mainloop, and what the two have in common.
double EstimateWarps(const SlabMatrix& w, int64_t m, const TilePlan& plan, const GpuLimits& limits);
double EstimateGroups(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                      const GpuLimits& limits);

struct BlockWork {
  double steps;
  double segments;
  double sharers;  // Of a tile, if it is shared.
};
BlockWork BusiestBlock(const TilePlan& plan, const TileGeometry& geometry);

// For a word of eight weights, as the decoders count them.
int DecodeInstructions(const SlabMatrix& w);

// Work that overlaps takes a little longer than its longest part; less so for a high `power`.
double Overlapped(int power, std::initializer_list<double> parts);

}  // namespace quantd::cuda
