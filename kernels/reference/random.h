// Seeded inputs for checking kernels. The same seed gives the same data on every machine.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd::reference {

// A scheme, and the choices that Scheme leaves to the tensors.
struct MatrixKind {
  Scheme scheme;
  DType float_type = DType::kFloat16;
  bool act_order = false;
  // For grouped w4a8: scales large enough that some rescaled codes leave int8 and are clamped.
  bool saturates = false;
  // For MXFP4, unless 0: a third of the scales are so many powers of two below the greatest.
  int scale_spread = 0;
};

// Such as "w4a16 g32 asymmetric bfloat16 act-order".
std::string Describe(const MatrixKind& kind);

// Kinds that between them reach every decoder of every kernel.
std::vector<MatrixKind> EveryMatrixKind();

// Close to Gaussian, with mean 0.
absl::StatusOr<Tensor> RandomTensor(DType dtype, Shape shape, uint64_t seed, float deviation = 1);

// A valid matrix whose codes, scales, zero points and sparsity pattern are all random, so that any
// mix-up of them shows. `n` and `k` are rounded up to what the scheme allows.
absl::StatusOr<Quantized> RandomMatrix(const MatrixKind& kind, int64_t n, int64_t k, uint64_t seed);

// So many such matrices of a dense kind, each with a tensor scale and a g_idx of its own.
absl::StatusOr<Quantized> RandomExperts(const MatrixKind& kind, int64_t experts, int64_t n,
                                        int64_t k, uint64_t seed);

}  // namespace quantd::reference
