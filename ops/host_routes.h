#pragma once

#include "ops/host_chain.h"

namespace quantd {

// RunHostChain for a call with routes: a plain chain for each expert, on the rows that go to it.
absl::StatusOr<ChainResult> RunHostRoutes(std::span<const HostMatrix* const> weights,
                                          const ChainCall& call, HostGemm gemm,
                                          absl::FunctionRef<absl::Status()> wanted);

}  // namespace quantd
