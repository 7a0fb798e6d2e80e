// The GEMM of gemm_call.h as plain loops, and the bound within which a kernel must agree with it.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "ops/chain_call.h"
#include "ops/gemm_call.h"

namespace quantd::reference {

// The operands x' and the factors s of a call.
struct Activations {
  std::vector<float> operands;  // [m, k]
  std::vector<float> scales;    // [m]
  // [m, blocks], if each block of inputs has a scale. The operands include them.
  std::vector<float> block_scales;
};
Activations QuantizeActivations(const GemmCall& call);

// One row of w as a GEMM sees it.
struct WeightRow {
  WeightRow(const QuantizedView& w, int64_t n);

  int64_t n;
  float scale;
  std::vector<float> operands;
  std::vector<float> block_scales;  // For block-wise FP8. The operands include them.
};

// A row of operands that it does not own, with the scales of its blocks, if they have any.
struct OperandRow {
  std::span<const float> operands;
  std::span<const float> block_scales;

  float ScaleAt(size_t k) const {
    return block_scales.empty() ? 1 : block_scales[k / kFp8BlockSize];
  }
  // What FP8 tensor cores are given.
  float CodeAt(size_t k) const {
    return operands[k] == 0 ? 0 : RoundTo(DType::kE4m3, operands[k] / ScaleAt(k));
  }
};

// One element of y before it is narrowed.
struct Exact {
  double value;
  double magnitude;  // The same sum over the magnitudes of its products, without the bias.
  // What it was made of: two rows, and the factor of their sum.
  OperandRow x;
  OperandRow w;
  double factor;
};
Exact GemmElement(const GemmCall& call, const Activations& x, int64_t m, const WeightRow& w);

// How far a kernel's arithmetic can move it, whatever the order of its sums. `fp8_sum_inputs` is
// that of the kernel's row in the table.
double Tolerance(const Exact& exact, const GemmCall& call, int fp8_sum_inputs);

struct CheckOptions {
  int64_t most_elements = INT64_MAX;  // If y has more, this many are checked, spread all over it.
  int fp8_sum_inputs = 0;
};

// Some elements of y as GemmElement gives them, to check any number of results against.
class GemmSample {
 public:
  GemmSample(const Quantized& matrix, const GemmCall& call, const CheckOptions& options);

  // Of the elements, in y read row by row.
  const std::vector<int64_t>& indices() const { return indices_; }
  // value(i) is the result at indices()[i], and may have been rounded once to its type. The error
  // names an element that is out of bounds.
  absl::Status Check(absl::FunctionRef<float(size_t)> value) const;

 private:
  struct Bound {
    double value;
    double tolerance;
  };

  int64_t n_;
  DType dtype_;
  std::vector<int64_t> indices_;
  std::vector<Bound> bounds_;
};

// Checks the type and shape of y, and a sample of it.
absl::Status CheckGemm(const Quantized& matrix, const GemmCall& call, const Tensor& y,
                       const CheckOptions& options = {});

// The same for a chain of one product by `matrix`, with one unweighted route for each row: the rows
// of each expert are checked as one GEMM, and the others must be 0.
absl::Status CheckRoutedGemm(const Quantized& matrix, const ChainCall& call, const Tensor& y,
                             const CheckOptions& options = {});

}  // namespace quantd::reference
