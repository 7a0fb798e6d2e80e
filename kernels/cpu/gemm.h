#pragma once

#include "formats/decode.h"
#include "ops/gemm_call.h"

namespace quantd::cpu {

// Fills `y` as gemm_call.h defines it. Scratch memory grows with neither M nor N.
void Gemm(const QuantizedView& w, const GemmCall& call, Tensor& y);

}  // namespace quantd::cpu
