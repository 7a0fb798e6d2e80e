// How far GPTQ moves the inputs that are still to be rounded, for each unit that an earlier one
// lost.
//
// With the damped Hessian factored as L L^T, a row's errors e cost |e L|^2. Element j of e L holds
// only the errors of the places from j up, so places are rounded from the last to the first, and
// place j aims at its weight plus the sum of e[i] * L[i,j] / L[j,j] over those before it. This
// equals the published updates by the inverse Hessian, but needs one factorization and no inverse.
//
// Every sum has one order whatever the threads and the instruction set, and so has one result.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cpu/simd.h"
#include "ops/quantize_call.h"

namespace quantd {

class Feedback {
 public:
  // As Gptq::Factor. The accessors are valid once it has returned true.
  absl::StatusOr<bool> Factor(const Calibration& calibration, double unit, double damping);

  // At most the memory that it takes for `k` inputs.
  static int64_t SizeBytes(int64_t k);

  // The input at each place. The places from there to the end of the last square are padding.
  std::span<const int32_t> inputs() const { return inputs_; }
  int64_t squares() const { return CeilDiv(std::ssize(inputs_), kSquareSide); }
  // For `from` >= `to`, element [i][j] is L[i,j] / L[j,j] for place i of the one and j of the
  // other.
  const Square& At(int64_t from, int64_t to) const { return squares_[TriangleIndex(from, to)]; }
  // L[j,j]^2 by input: what a unit of its squared rounding error costs, after the feedback.
  std::span<const float> importance() const { return importance_; }

 private:
  bool Decompose(const Tensor& hessian, double unit, double damping);
  // Sets a square to the Hessian's, less what the columns of L before it account for.
  void Reduce(const Tensor& hessian, double unit, int64_t row, int64_t column);
  void Normalize();

  std::vector<int32_t> inputs_;
  Tensor memory_;
  Square* squares_ = nullptr;  // The lower triangle. Until Normalize, each is transposed.
  std::vector<float> importance_;
};

}  // namespace quantd
