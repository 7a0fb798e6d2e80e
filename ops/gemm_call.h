// The step from a Gemm request to work that any device can do.

#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "formats/rules/activations.h"

namespace quantd {

// Up to this many rows of x, a weight's sums are split and ordered alike on one model of GPU. So a
// row's bits depend neither on the number of rows nor on the other rows.
inline constexpr int kMostInvariantTokens = 32;

// A request as the caller spelled it; quantd.v1.GemmRequest documents the fields.
struct GemmOptions {
  std::optional<Tensor> bias;
  std::optional<DType> out_dtype;
  std::optional<float> input_scale;
  std::optional<InputScaling> input_scaling;  // Neither kStatic nor kPerBlock.
  std::optional<float> out_scale;
};

// All that the work of a GEMM depends on, but for the elements of its tensors and the number of
// rows of x. With x' and its factor s from `activations`, and w' from GemmOperand:
//
//   y[m,n] = out(sum_k(x'[m,k] * w'[n,k]) * ChannelScale(n) * s[m] * alpha + bias[n])
//
// Where activations are quantized or weights are sparse, arithmetic alone could hide a NaN or an
// infinity in x, so s is NaN for a row that holds one.
struct GemmParams {
  int64_t n = 0;
  int64_t k = 0;
  DType out_dtype = DType::kFloat16;
  ActivationRule activations;  // Its source is the type of x.
  bool marks_nonfinite_rows = false;
  // The matrix's tensor scale times out_scale. With experts only the latter, since each has its
  // own.
  float alpha = 1;

  bool operator==(const GemmParams&) const = default;
};

// A checked request.
struct GemmCall : GemmParams {
  Tensor x;  // [m, k]
  Shape y_shape;
  std::optional<Tensor> bias;  // float32 [n]. Absent, the weight's own applies.

  int64_t m() const { return x.dim(0); }
};

// For an x of that type and shape. The elements of `matrix` and the bias of `options` are not read.
absl::StatusOr<GemmParams> MakeGemmParams(const Quantized& matrix, DType x_dtype,
                                          const Shape& x_shape, const GemmOptions& options);

absl::StatusOr<GemmCall> MakeGemmCall(const Quantized& matrix, const Tensor& x,
                                      const GemmOptions& options);

// Checks a bias for a matrix of `n` rows and widens it to float32.
absl::StatusOr<Tensor> WidenBias(const Tensor& bias, int64_t n);

}  // namespace quantd
