// Every timed result is checked.

#pragma once

#include "devices/cuda/context.h"
#include "kernels/reference/gemm.h"

namespace quantd::bench {

inline constexpr int64_t kCheckedElements = 256;

// cuBLAS may add partial sums in float16, or leave them all to FP8 tensor cores, so it is held to a
// looser bound than our kernels.
absl::Status CheckCublas(const Tensor& x, const Tensor& w, const Tensor& y);

// `y` is float16, in device memory. Leaves NaN in the elements that it checked.
absl::Status CheckAndSpoil(cuda::Context& context, void* y, const reference::GemmSample& sample);

}  // namespace quantd::bench
