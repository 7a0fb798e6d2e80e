// The GEMM of gemm_call.h as plain loops, and the bound within which a kernel must agree with it.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "kernels/gemm_call.h"

namespace quantd::reference {

// The operands x' and the factors s of a call.
struct Activations {
  std::vector<float> operands;  // [m, k]
  std::vector<float> scales;    // [m]
};
Activations QuantizeActivations(const GemmCall& call);

// One element of y before it is narrowed.
struct Exact {
  double value;
  // The most that float32 sums and scaling, in any order, can move it.
  double tolerance;
};
Exact GemmElement(const QuantizedView& w, const GemmCall& call, const Activations& x, int64_t m,
                  int64_t n);

// Checks y against GemmElement, allowing for one rounding to its type. Only every `row_step`-th row
// and `column_step`-th column are checked, with the last of each. The error names the first element
// that is out of bounds.
absl::Status CheckGemm(const Quantized& matrix, const GemmCall& call, const Tensor& y,
                       int64_t row_step = 1, int64_t column_step = 1);

}  // namespace quantd::reference
