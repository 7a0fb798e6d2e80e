#pragma once

#include "formats/dtype.h"

namespace quantd::cuda {

// Kernels read token scales in whole tiles, so their memory reaches to a multiple of this.
inline constexpr int kTokenScalePadding = 256;

// Where, among those of `m` tokens, a token's scale for a span of kFp8BlockSize inputs is.
QUANTD_HD constexpr int64_t SpanScaleIndex(int64_t token, int64_t span, int64_t m) {
  return span * RoundUp(m, kTokenScalePadding) + token;
}

// The last step of every GEMM kernel: scale the sums, add the bias, and narrow once. Null pointers
// stand for factors of 1 and a bias of 0. All are aligned to 16 bytes.
struct Epilogue {
  void* y = nullptr;  // [m, n]
  DType dtype = DType::kFloat16;
  int m = 0;
  int n = 0;
  const float* channel_scales = nullptr;  // [n]
  const float* token_scales = nullptr;    // [m]
  float alpha = 1;
  const float* bias = nullptr;  // [n]
  bool rectifies = false;       // Whether ReLU follows the bias.
};

}  // namespace quantd::cuda
