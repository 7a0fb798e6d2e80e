// The GEMM of gemm_call.h as plain loops, and the bound within which a kernel must agree with it.

#pragma once

#include <cstdint>
#include <string_view>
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

// One row of w as a GEMM sees it.
struct WeightRow {
  WeightRow(const QuantizedView& w, int64_t n);

  int64_t n;
  float scale;
  std::vector<float> operands;
};

// One element of y before it is narrowed.
struct Exact {
  double value;
  double magnitude;  // The same sum over the magnitudes of its products, without the bias.
};
Exact GemmElement(const GemmCall& call, const Activations& x, int64_t m, const WeightRow& w);

// How far the arithmetic of the kernel of that name can move it, whatever the order of its sums.
double Tolerance(const Exact& exact, const GemmCall& call, std::string_view kernel);

struct CheckOptions {
  int64_t most_elements = INT64_MAX;  // If y has more, this many are checked, spread all over it.
  std::string_view kernel;
};

// Checks y against GemmElement, allowing for one rounding to its type. The error names an element
// that is out of bounds.
absl::Status CheckGemm(const Quantized& matrix, const GemmCall& call, const Tensor& y,
                       const CheckOptions& options = {});

}  // namespace quantd::reference
