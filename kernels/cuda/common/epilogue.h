#pragma once

#include "formats/dtype.h"
#include "kernels/cuda/common/sieve.h"

namespace quantd::cuda {

// Kernels read token scales in whole tiles, so those of `m` tokens need room for this many.
QUANTD_HD constexpr int64_t PaddedTokens(int64_t m) { return RoundUp(m, 8) + 256; }

// Where, among those of `m` tokens, a token's scale for a span of kFp8BlockSize inputs is.
QUANTD_HD constexpr int64_t SpanScaleIndex(int64_t token, int64_t span, int64_t m) {
  return span * PaddedTokens(m) + token;
}

// A gated activation that an epilogue can apply. With g at most `limit` and u within it, it is
// g * sigmoid(slope * g) * (u + offset).
struct SigmoidGate {
  float slope = 0;  // 0 for none.
  float limit = 0;
  float offset = 0;

  QUANTD_HD explicit operator bool() const { return slope != 0; }
};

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
  // As in limbs.h: each 2^limb_shift of the m rows of sums add up to one row of y, the odd ones
  // times `unboost`.
  int limb_shift = 0;
  float unboost = 1;
  // For experts on warpgroups. With it y is [m, n / 2], and has 16 bits.
  SigmoidGate gate;
  Sieve sieve;  // Only for float32.

  // Of y.
  QUANTD_HD int columns() const { return gate ? n / 2 : n; }

  // Experts have n channel scales and biases each.
  QUANTD_HD Epilogue OfExpert(int expert) const {
    Epilogue own = *this;
    if (channel_scales != nullptr) own.channel_scales += int64_t{expert} * n;
    if (bias != nullptr) own.bias += int64_t{expert} * n;
    return own;
  }
};

}  // namespace quantd::cuda
