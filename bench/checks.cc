#include "bench/checks.h"

#include <cmath>

#include "bench/probes.h"
#include "formats/status.h"

namespace quantd::bench {

absl::Status CheckCublas(const Tensor& x, const Tensor& w, const Tensor& y) {
  const double largest_relative_error = w.dtype() == DType::kE4m3 ? 3e-2 : 5e-3;
  const int64_t m = x.dim(0) - 1;
  const int64_t k = x.dim(1);
  double error = 0;
  double norm = 0;
  for (int64_t n = 0; n < w.dim(0); n += (w.dim(0) / kCheckedElements) | 1) {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) sum += x.FloatAt(m * k + i) * w.FloatAt(n * k + i);
    error = std::hypot(error, sum - y.FloatAt(m * w.dim(0) + n));
    norm = std::hypot(norm, sum);
  }
  if (error <= largest_relative_error * norm) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cuBLAS is off by a relative ", error / norm));
}

absl::Status CheckAndSpoil(cuda::Context& context, void* y, const reference::GemmSample& sample) {
  const int64_t count = std::ssize(sample.indices());
  cuda::Arena memory;
  ABSL_ASSIGN_OR_RETURN(
      const auto* indices,
      memory.Keep<int64_t>(context.Upload(std::as_bytes(std::span(sample.indices())))));
  ABSL_ASSIGN_OR_RETURN(auto* values, memory.Keep<uint16_t>(context.Allocate(2 * count)));
  ABSL_RETURN_IF_ERROR(
      cuda::ToStatus(TakeElements(static_cast<uint16_t*>(y), indices, static_cast<int>(count),
                                  values, context.stream()),
                     "sampling y"));
  ABSL_ASSIGN_OR_RETURN(const Tensor found, context.Download(values, DType::kFloat16, {count}));
  return sample.Check([&found](size_t i) { return found.FloatAt(static_cast<int64_t>(i)); });
}

}  // namespace quantd::bench
