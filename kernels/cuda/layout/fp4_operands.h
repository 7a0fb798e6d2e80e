// An NVFP4 matrix as Blackwell's tensor cores read it. Needs no CUDA.

#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd::cuda {

// Rows of codes and of sums must be multiples of 16 bytes, and scales come in fours.
constexpr int64_t Fp4PaddedK(int64_t k) { return RoundUp(k, 4 * kNvfp4GroupSize); }
constexpr int64_t Fp4PaddedN(int64_t n) { return RoundUp(n, 4); }

// All padding is zero.
struct Fp4Operands {
  Tensor codes;   // [Fp4PaddedN, Fp4PaddedK / 2]
  Tensor scales;  // Swizzled.
};
absl::StatusOr<Fp4Operands> ArrangeFp4(const Quantized& matrix);

}  // namespace quantd::cuda
