// The kernels of a chain, from inputs to outputs that are both in device memory.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/chain_call.h"
#include "kernels/cuda/gpu_weight.h"

namespace quantd::cuda {

// The addresses of a call's tensors; null for those that it lacks.
struct ChainPlaces {
  const void* x = nullptr;
  std::vector<const float*> biases;  // The call's own, one for each product.
  void* y = nullptr;
  int64_t* indices = nullptr;
};

// `call` has at least one row. Returns the kernel of its last product. With `starts_early`, the
// first kernel may start under the one ahead of it, as all later ones do.
absl::StatusOr<const Kernel*> EnqueueChain(Gpu& gpu, std::span<const GpuWeight* const> weights,
                                           const ChainCall& call, const ChainPlaces& places,
                                           bool starts_early);

}  // namespace quantd::cuda
