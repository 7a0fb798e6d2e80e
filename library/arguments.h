// From the structs of the C header to checked values.

#pragma once

#include <quantd/kernels.h>

#include "library/weight.h"
#include "ops/host_chain.h"

namespace quantd::library {

// The matrix shares the caller's memory.
absl::StatusOr<HostMatrix> ReadMatrix(const quantd_matrix& matrix);

absl::StatusOr<Call> ReadCall(const Weight& weight, const quantd_gemm_args& args);
absl::StatusOr<Call> ReadCall(const Weight& up, const Weight& down, const quantd_moe_args& args);

// The routes and the mask of a call, with each tensor as `make` returns it.
absl::StatusOr<RowOptions> RowOptionsOf(
    const Call& call, absl::FunctionRef<absl::StatusOr<Tensor>(const Strided&)> make);

// That of the rows of `parts`, unless they cannot be one weight.
absl::StatusOr<Quantized> OutlineOfStack(std::span<const WeightRef> parts);

}  // namespace quantd::library
