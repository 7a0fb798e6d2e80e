// NVFP4 on Blackwell's block-scaled tensor cores. The kernels are CUTLASS's, and yield float32 sums
// that the common epilogue finishes.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace quantd::cuda {

// sums[m, n] = x[m, k] * w[n, k]^T. Codes are rows of nibbles, and scales are swizzled.
struct Fp4Problem {
  int m = 0;
  int n = 0;
  int k = 0;
  const void* x_codes = nullptr;
  const void* x_scales = nullptr;
  const void* w_codes = nullptr;
  const void* w_scales = nullptr;
  float* sums = nullptr;
};

// Where the kernel will look for an input of a row of x and of a row of w, and for the sum of
// those two rows. Codes count in nibbles.
struct Fp4Offsets {
  int64_t x_code;
  int64_t x_scale;
  int64_t w_code;
  int64_t w_scale;
  int64_t sum;
};

struct Fp4Kernel {
  cudaError_t (*launch)(const Fp4Problem& problem, cudaStream_t stream);
  // These run on the host, so that what we pass to CUTLASS can be tested without such a GPU.
  bool (*accepts)(const Fp4Problem& problem);
  Fp4Offsets (*offsets)(const Fp4Problem& problem, int x_row, int w_row, int k);
};

const Fp4Kernel& Sm100Fp4Kernel();
const Fp4Kernel& Sm120Fp4Kernel();

}  // namespace quantd::cuda
