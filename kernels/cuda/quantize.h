// The GPU kernels of Quantize and Dequantize. All pointers are to device memory, aligned to 16
// bytes.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/decode.h"
#include "ops/quantize_job.h"

namespace quantd::cuda {

// Where `fast` is given, these say whether they took a kernel for a common case.

// The scratch needs no initial value, and its size does not grow with N.
int64_t RoundingScratchBytes(int64_t n, int64_t groups);
cudaError_t LaunchRounding(const RoundingJob& job, void* scratch, cudaStream_t stream,
                           bool* fast = nullptr);

// `out` is [n, k] of `dtype`.
cudaError_t LaunchDequantize(const QuantizedView& w, DType dtype, void* out, cudaStream_t stream,
                             bool* fast = nullptr);

// What those two try first. They return false, and launch nothing, for a case that they lack.
bool TryFastRounding(const RoundingJob& job, cudaStream_t stream);
bool TryFastDequantize(const QuantizedView& w, DType dtype, void* out, cudaStream_t stream);

}  // namespace quantd::cuda
