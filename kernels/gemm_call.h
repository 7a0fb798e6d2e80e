// The step from a Gemm request to work that any device can do.

#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "formats/rules/activations.h"

namespace quantd {

// A request as the caller spelled it; quantd.v1.GemmRequest documents the fields.
struct GemmOptions {
  std::optional<Tensor> bias;
  std::optional<DType> out_dtype;
  std::optional<float> input_scale;
  std::optional<InputScaling> input_scaling;  // Neither kStatic nor kPerBlock.
  std::optional<float> out_scale;
};

// A checked request. With x' and its factor s from `activations`, and w' from GemmOperand:
//
//   y[m,n] = out(sum_k(x'[m,k] * w'[n,k]) * ChannelScale(n) * s[m] * alpha + bias[n])
//
// Where activations are quantized or weights are sparse, arithmetic alone could hide a NaN or an
// infinity in x, so s is NaN for a row that holds one.
struct GemmCall {
  Tensor x;  // [m, k]
  Shape y_shape;
  DType out_dtype = DType::kFloat16;
  ActivationRule activations;
  bool marks_nonfinite_rows = false;
  float alpha = 1;             // The matrix's tensor scale times out_scale.
  std::optional<Tensor> bias;  // float32 [n]. Absent, the weight's own applies.

  int64_t m() const { return x.dim(0); }
};

absl::StatusOr<GemmCall> PlanGemm(const Quantized& matrix, const Tensor& x,
                                  const GemmOptions& options);

// Checks a bias for a matrix of `n` rows and widens it to float32.
absl::StatusOr<Tensor> PlanBias(const Tensor& bias, int64_t n);

}  // namespace quantd
