// Quantize and Dequantize of the CUDA device, with the contracts of devices/device.h. Each is a
// whole operation of `context`, from Begin to Finish, and takes the rows a band at a time: the host
// stages one while the GPU works on another, and device memory does not grow with N.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "devices/cuda/context.h"
#include "devices/device.h"

namespace quantd::cuda {

int64_t QuantizeBytes(const QuantizeCall& call);
int64_t DequantizeBytes(const Quantized& matrix, DType dtype);

absl::StatusOr<std::vector<QuantizeResult>> Quantize(Context& context, const QuantizeCall& call,
                                                     Trace& trace);

absl::StatusOr<Tensor> Dequantize(Context& context, const Quantized& matrix, DType dtype,
                                  Trace& trace);

}  // namespace quantd::cuda
