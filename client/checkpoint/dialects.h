// Where a loader wants a layer's tensors named or shaped otherwise than its layout has them.

#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/loaders.h"
#include "formats/layouts/layout.h"

namespace quantd::checkpoint {

struct Dialect {
  std::string layout;
  // FP8's scales for a whole tensor are weight_scale_inv and activation_scale.
  bool has_transformers_scale_names = false;
  // An expert's tensors are "w13_weight_packed" and the like, as vLLM has them for gpt-oss.
  bool joins_expert_names = false;
  bool in_bytes = false;  // As in Form.
};
Dialect DialectOf(const std::string& layout, std::optional<Loader> loader,
                  const Architecture& architecture);

// The tensors have their whole names.
absl::StatusOr<Packed> PackLayer(const std::string& layer, const Quantized& matrix,
                                 const Dialect& dialect);

// Turns compressed-tensors' `weight`, with a code of `bits` in each byte, into `weight_packed`.
absl::Status PackBytes(int bits, TensorMap& tensors);

}  // namespace quantd::checkpoint
