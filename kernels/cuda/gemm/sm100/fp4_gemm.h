// NVFP4 on Blackwell's block-scaled tensor cores. The mainloops are CUTLASS's, and each applies our
// epilogue before it stores. None has run on such a GPU.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/common/epilogue.h"

namespace quantd::cuda {

// TMA stores only rows that are multiples of 16 bytes. Others need a second pass.
constexpr bool Fp4CanStore(int64_t n, DType dtype) { return n * SizeOf(dtype) % 16 == 0; }

// The epilogue of x[m, k] * w[n, k]^T. Codes are rows of nibbles, and scales are swizzled.
struct Fp4Problem {
  Epilogue epilogue;  // Without limbs or a gate, and such that Fp4CanStore(n, dtype).
  int k = 0;
  const void* x_codes = nullptr;
  const void* x_scales = nullptr;
  const void* w_codes = nullptr;
  const void* w_scales = nullptr;
};

// Where the kernel will look for an input of a row of x and of a row of w, and where it will put
// the result of those two rows. Codes count in nibbles, and y in bytes.
struct Fp4Offsets {
  int64_t x_code;
  int64_t x_scale;
  int64_t w_code;
  int64_t w_scale;
  int64_t y;
};

// One tile, for one width of y.
struct Fp4Variant {
  cudaError_t (*launch)(const Fp4Problem& problem, cudaStream_t stream);
  // These run on the host, so that what we pass to CUTLASS can be tested without such a GPU.
  bool (*accepts)(const Fp4Problem& problem);
  Fp4Offsets (*offsets)(const Fp4Problem& problem, int x_row, int w_row, int k);
};

// No variant splits K, so a row's bits depend on no other row.
struct Fp4Kernel {
  static constexpr int kMostFewTokens = 256;

  const Fp4Variant& VariantFor(int64_t m, DType dtype) const {
    if (dtype == DType::kFloat32) return float32;
    return m <= kMostFewTokens ? few_tokens : many_tokens;
  }

  // These two store float16 and bfloat16.
  Fp4Variant few_tokens;
  Fp4Variant many_tokens;
  // Has one tile for any number of tokens: it is rarely asked for, and each is slow to compile.
  Fp4Variant float32;
};

const Fp4Kernel& Sm100Fp4Kernel();
const Fp4Kernel& Sm120Fp4Kernel();

}  // namespace quantd::cuda
