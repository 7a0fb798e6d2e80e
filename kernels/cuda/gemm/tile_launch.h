#pragma once

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "kernels/cuda/gemm/activations.h"
#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

struct TileLaunch {
  const TileKernel& variant;
  const TilePlan& plan;
  const SlabMatrix& w;
  const Operands& x;
  const RoutedRows& routed;
  const Epilogue& epilogue;
  void* partial_sums;  // TileGeometry::partial_sum_bytes of them.
  uint32_t* arrivals;
  bool pdl;
  ActivationRule rule = {};  // As in TileArgs. With one, `x` is not yet quantized.
};

// Enqueues a tiled mainloop and, if the plan has one, the kernel that adds up its shared tiles.
absl::Status LaunchTiles(const TileLaunch& launch, cudaStream_t stream);

}  // namespace quantd::cuda
