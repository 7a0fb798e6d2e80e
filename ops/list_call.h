// The step from top-k over a list of weights to a call for each, whose results a Ranking merges.

#pragma once

#include <cstdint>
#include <vector>

#include "ops/chain_call.h"

namespace quantd {

struct ListCall {
  struct Part {
    ChainCall call;         // Its values are float32.
    int64_t first_row = 0;  // Of its weight, in the list.
  };

  std::vector<Part> parts;
  DType out_dtype = DType::kFloat16;
  Shape y_shape;
};

// `layer` has one or more matrices. Its bias and the mask span the rows of them all.
absl::StatusOr<ListCall> MakeListCall(const LayerOptions& layer, const Tensor& x, int64_t top_k,
                                      const RowOptions& rows);

}  // namespace quantd
