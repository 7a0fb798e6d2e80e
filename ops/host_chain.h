// Chains and top-k for the devices that compute in host memory.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "ops/chain_call.h"

namespace quantd {

// Fills `y`, which has its type and shape. `call` has at least one row, and its bias is the one
// that applies.
using HostGemm = void (*)(const QuantizedView& w, const GemmCall& call, Tensor& y);

struct HostMatrix {
  Quantized matrix;
  std::optional<Tensor> bias;
};

// As Device::Chain.
absl::StatusOr<ChainResult> RunHostChain(std::span<const HostMatrix* const> weights,
                                         const ChainCall& call, HostGemm gemm,
                                         absl::FunctionRef<absl::Status()> wanted);

}  // namespace quantd
