#pragma once

#include "formats/tensor.h"
#include "ops/quantize_job.h"

namespace quantd::cpu {

// Does a job in host memory. Each thread takes scratch for a few rows.
void Round(const RoundingJob& job);

// Fills `out`, which has its type and shape.
void Dequantize(const QuantizedView& w, Tensor& out);

}  // namespace quantd::cpu
