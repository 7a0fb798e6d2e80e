#pragma once

#include <string>

#include "bench/cublas.h"
#include "devices/cuda/gpu.h"

namespace quantd::bench {

// Times a model of four w4a8 layers, 8192 to 21504 and back twice, on 64 x 32 tokens, with the
// quantizing of each layer's input, beside the same layers in cuBLAS. Returns a report.
absl::StatusOr<std::string> MeasureLayers(cuda::Gpu& gpu, const Cublas& cublas);

}  // namespace quantd::bench
