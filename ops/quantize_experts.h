// Quantize and Dequantize of matrices that may have experts, for devices that know only of plain
// ones. Each expert is rounded as if it were the only source of a call.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "ops/quantize_call.h"

namespace quantd {

// A checked request, as calls for a device.
class QuantizePlan {
 public:
  using Quantize =
      absl::FunctionRef<absl::StatusOr<std::vector<QuantizeResult>>(const QuantizeCall&)>;

  // The sources are all [N, K], or all [E, N, K]. A hessian or a g_idx may have that axis too.
  static absl::StatusOr<QuantizePlan> Make(std::vector<Tensor> sources,
                                           const QuantizeOptions& options);

  // One result for each source.
  absl::StatusOr<std::vector<QuantizeResult>> Run(Quantize quantize) const;

 private:
  // Without experts, one list with one call. With them, a list for each source: one call with all
  // its experts, or one for each if their Hessians differ.
  std::vector<std::vector<QuantizeCall>> calls_;
  bool has_experts_ = false;
};

// What `dequantize` returns for the matrix, or for each of its experts.
absl::StatusOr<Tensor> DequantizeEach(
    const Quantized& matrix, DType dtype,
    absl::FunctionRef<absl::StatusOr<Tensor>(const Quantized&)> dequantize);

}  // namespace quantd
