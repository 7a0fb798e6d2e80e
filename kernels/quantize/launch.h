// The GPU kernels of Quantize and Dequantize. All pointers are to device memory.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/decode.h"
#include "kernels/quantize/job.h"

namespace quantd::cuda {

// The scratch needs no initial value, and its size does not grow with N.
int64_t RoundingScratchBytes(const RoundingJob& job);
cudaError_t LaunchRounding(const RoundingJob& job, void* scratch, cudaStream_t stream);

// `out` is [n, k] of `dtype`.
cudaError_t LaunchDequantize(const QuantizedView& w, DType dtype, void* out, cudaStream_t stream);

}  // namespace quantd::cuda
