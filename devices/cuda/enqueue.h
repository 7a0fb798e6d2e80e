// The kernels of a chain, from inputs to outputs that are both in device memory.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "devices/cuda/gpu_weight.h"
#include "ops/chain_call.h"

namespace quantd::cuda {

// The addresses of a call's tensors; null for those that it lacks.
struct ChainPointers {
  const void* x = nullptr;
  std::vector<const float*> biases;  // The call's own, one for each product.
  void* y = nullptr;
  int64_t* indices = nullptr;
};

// For `m` > 0 rows. Returns the kernel of the last product. With `pdl`, the first kernel
// may start under the one ahead of it, as all later ones do. `proceed` is called before each GEMM
// with its multiply-adds, and ends the chain if it fails.
absl::StatusOr<const Kernel*> EnqueueChain(Gpu& gpu, std::span<const GpuWeight* const> weights,
                                           const ChainParams& params, int64_t m,
                                           const ChainPointers& pointers, bool pdl,
                                           absl::FunctionRef<absl::Status(double)> proceed);

}  // namespace quantd::cuda
