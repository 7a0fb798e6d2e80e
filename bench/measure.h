#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "bench/cases.h"
#include "bench/cublas.h"
#include "bench/shapes.h"
#include "devices/cuda/gpu.h"

namespace quantd::bench {

struct Workload {
  std::vector<Case> cases;
  int swept_plans = 0;               // How many of the candidate plans to time too.
  bool times_gemm_alone = false;     // Or also chained, and with the preparing of x.
  DType baseline = DType::kFloat16;  // Of cuBLAS's operands; or kE4m3.
};

// Times the workload and cuBLAS on one Gaussian matrix of that size. A wrong result is an error.
absl::StatusOr<std::vector<Cell>> Measure(cuda::Gpu& gpu, const Cublas& cublas,
                                          const Workload& workload, const Size& size);

}  // namespace quantd::bench
