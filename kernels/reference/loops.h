// Plain loops on one thread, which all other kernels are tested against. Their contracts are those
// of the same names in kernels/cpu.

#pragma once

#include "ops/gemm_call.h"
#include "ops/quantize_job.h"

namespace quantd::reference {

void Round(const RoundingJob& job);
void Dequantize(const QuantizedView& w, Tensor& out);
void Gemm(const QuantizedView& w, const GemmCall& call, Tensor& y);

}  // namespace quantd::reference
