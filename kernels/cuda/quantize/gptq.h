// The GPU kernels of the method gptq, which give the bits of feedback.h and gptq.h. All pointers
// are to device memory, aligned to 256 bytes.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "ops/gptq_steps.h"

namespace quantd::cuda {

// A Feedback, as its accessors describe it.
struct FeedbackView {
  int64_t k = 0;
  const int32_t* inputs = nullptr;  // [k]
  Square* triangle = nullptr;       // [TriangleIndex(squares(), 0)]
  float* roots = nullptr;           // [squares() * kSquareSide]: L's diagonal, by place.
  float* importance = nullptr;      // [k]
  int32_t* failed = nullptr;        // Becomes 1 if the Hessian cannot be factored.

  QUANTD_HD int64_t squares() const { return CeilDiv(k, kSquareSide); }
  QUANTD_HD Square& At(int64_t row, int64_t column) const {
    return triangle[TriangleIndex(row, column)];
  }
};

// What one column of squares needs of the Hessian.
struct HessianStrip {
  int64_t column = 0;
  const void* rows = nullptr;  // [places, k]: the row of each of its places that is no padding.
  DType dtype = DType::kFloat32;
  double unit = 1;
  double damping = 0;
};

// To factor: zero `triangle` and `failed`, launch each column from the first, and then normalize.
cudaError_t LaunchFactorColumn(const FeedbackView& feedback, const HessianStrip& strip,
                               cudaStream_t stream);
cudaError_t LaunchNormalize(const FeedbackView& feedback, cudaStream_t stream);

// To do a job: fit, launch each square from the last, and then store. The three share the scratch,
// which needs no initial value.
int64_t GptqBandBytes(int64_t n, int64_t k, int64_t groups);
cudaError_t LaunchGptqFit(const RoundingJob& job, const FeedbackView& feedback, void* scratch,
                          cudaStream_t stream);
cudaError_t LaunchGptqSquare(const RoundingJob& job, const FeedbackView& feedback, int64_t square,
                             void* scratch, cudaStream_t stream);
cudaError_t LaunchGptqStore(const RoundingJob& job, void* scratch, cudaStream_t stream);

}  // namespace quantd::cuda
