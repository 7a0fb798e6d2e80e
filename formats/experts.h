// Matrices with a leading axis of experts.

#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd {

// The matrix of one expert, sharing its memory. A matrix without experts is its own expert 0.
Quantized ExpertOf(const Quantized& matrix, int64_t expert);

// How many matrices ExpertOf can return.
inline int64_t MatrixCount(const Quantized& matrix) {
  return matrix.experts > 0 ? matrix.experts : 1;
}

}  // namespace quantd
