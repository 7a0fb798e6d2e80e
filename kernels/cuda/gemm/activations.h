// Activations on their way into a GEMM. All pointers are to device memory.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/rules/activations.h"
#include "kernels/cuda/common/epilogue.h"
#include "kernels/cuda/common/launch.h"
#include "kernels/cuda/common/routed_rows.h"

namespace quantd::cuda {

// Activations as a GEMM kernel takes them.
struct Operands {
  void* data = nullptr;
  DType dtype = DType::kFloat16;  // kUInt8 stands for e2m1 codes, two to a byte.
  int columns = 0;                // Of each row, the zeros that pad it included.
  // With e2m1 codes: their block scales, swizzled. The padding must be zero already.
  uint8_t* block_scales = nullptr;
  // If each span of kFp8BlockSize inputs has a scale, and the data are codes: by SpanScaleIndex.
  float* span_scales = nullptr;
};

inline constexpr int kLargestParts = 1024;

struct ActivationArgs {
  const void* x = nullptr;  // [m, k] of rule.source
  int64_t m = 0;
  int k = 0;
  ActivationRule rule;
  // As in SlabSource: the input in each of the first `ordered_columns` columns. Null keeps the
  // order.
  const int32_t* order = nullptr;
  int ordered_columns = 0;
  // With experts, `order` has a row for each, and `m` is the most rows that there can be.
  RoutedRows routed;
  Operands operands;  // Its columns are a multiple of 16. Without data, only the scales are made.
  // [m]: each row's factor, or NaN for a row that is not finite. Null if neither is needed.
  float* token_scales = nullptr;
  uint32_t* tensor_largest = nullptr;  // [kLargestParts]: scratch for scaling per tensor.

  // Of x, as far as the host knows them.
  QUANTD_HD int rows() const {
    return static_cast<int>(m) / (routed.of_routes != nullptr ? routed.top : 1);
  }
};

// Orders, pads and quantizes the activations.
cudaError_t PrepareActivations(const ActivationArgs& args, Pdl use, cudaStream_t stream);

}  // namespace quantd::cuda
