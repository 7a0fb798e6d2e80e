// The part of MakeChainCall that concerns experts.

#pragma once

#include <span>
#include <string>

#include "ops/chain_call.h"

namespace quantd {

// Refuses experts without ids, ids without experts, and layers that do not go with them.
absl::Status CheckRoutable(std::span<const LayerOptions> layers, int64_t top_k,
                           const RowOptions& rows);

// What an error calls that one of `count` layers, such as "layers[1]: " or "down: ".
std::string LayerPrefix(size_t layer, size_t count, const RowOptions& rows);

// Checks the routes of `rows`, which has ids, and gives them to a call that has its layers.
absl::Status AddRoutes(const RowOptions& rows, ChainCall& call);

// Element `index` of int32 or int64 ids.
inline int64_t ExpertIdAt(const Tensor& ids, int64_t index) {
  return ids.dtype() == DType::kInt32 ? ids.data<int32_t>()[index] : ids.data<int64_t>()[index];
}

}  // namespace quantd
