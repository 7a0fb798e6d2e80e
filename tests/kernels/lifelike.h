// Data like that of real layers. Unlike Gaussians, their products do not cancel, so a sum that is
// cut off towards zero shows.

#pragma once

#include <string>
#include <vector>

#include "tests/kernels/fixture.h"

namespace quantd::testing {

// x repeats this many rows, so that the exact product of many is cheap.
inline constexpr int kDistinctRows = 5;

struct Lifelike {
  std::string name;
  Tensor w;  // float16 [n, k]
  Tensor x;  // float16 [kDistinctRows, k]
};

// Both uniform in [0, 1).
Lifelike OfOneSign(int64_t n, int64_t k);
// That, and the same with the sign of x flipped, with large means, and with outlier channels.
std::vector<Lifelike> EveryLifelike(int64_t n, int64_t k);

// `m` rows that repeat those of `rows`.
Tensor Repeated(const Tensor& rows, int64_t m);

// The product of the rounded operands, [kDistinctRows, n] in float32.
Tensor ExactProduct(const Quantized& matrix, const Tensor& x, const GemmOptions& options);

// The largest relative error of a row of `y`, in the Euclidean norm. It looks at the first and last
// rows, and at some thirty between them.
double WorstRowError(const Tensor& y, const Tensor& exact);

}  // namespace quantd::testing
