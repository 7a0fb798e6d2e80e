// From the structs of the C header to checked values.

#pragma once

#include <quantd/kernels.h>

#include "library/weight.h"
#include "ops/host_chain.h"

namespace quantd::library {

// The matrix shares the caller's memory.
absl::StatusOr<HostMatrix> ReadMatrix(const quantd_matrix& matrix);

absl::StatusOr<Call> ReadCall(const Quantized& outline, const quantd_gemm_args& args);

// That of the rows of `parts`, unless they cannot be one weight.
absl::StatusOr<Quantized> OutlineOfStack(std::span<const WeightRef> parts);

}  // namespace quantd::library
