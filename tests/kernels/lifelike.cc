#include "tests/kernels/lifelike.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace quantd::testing {
namespace {

Tensor Uniform(int64_t rows, int64_t k, float low, float high) {
  std::minstd_rand random(rows + k);
  std::uniform_real_distribution<float> draw(low, high);
  return Filled(DType::kFloat16, rows, k, [&](int64_t, int64_t) { return draw(random); });
}

Tensor Shifted(int64_t rows, int64_t k, float mean, float deviation) {
  const Tensor noise = Gaussian(DType::kFloat32, {rows, k}, deviation);
  const auto* values = noise.data<float>();
  return Filled(DType::kFloat16, rows, k,
                [&](int64_t row, int64_t i) { return mean + values[row * k + i]; });
}

}  // namespace

Lifelike OfOneSign(int64_t n, int64_t k) {
  return {"of one sign", Uniform(n, k, 0, 1), Uniform(kDistinctRows, k, 0, 1)};
}

std::vector<Lifelike> EveryLifelike(int64_t n, int64_t k) {
  const Lifelike positive = OfOneSign(n, k);
  const Tensor biased = Shifted(n, k, 0.02F, 0.02F);
  const Tensor outliers = Filled(DType::kFloat16, kDistinctRows, k, [&](int64_t row, int64_t i) {
    return (positive.x.FloatAt(row * k + i) - 0.25F) * (i % 509 == 3 ? 200.0F : 1.0F);
  });
  return {positive,
          {"negative", positive.w, Uniform(kDistinctRows, k, -1, 0)},
          {"with a large mean", biased, Shifted(kDistinctRows, k, 10, 1)},
          {"with outlier channels", biased, outliers}};
}

Tensor Repeated(const Tensor& rows, int64_t m) {
  Tensor all = Ok(Tensor::Zeros(rows.dtype(), {m, rows.dim(1)}));
  for (int64_t i = 0; i < m; ++i) {
    const Tensor row = rows.Rows(i % rows.dim(0), 1);
    std::ranges::copy(row.bytes(), all.mutable_data<std::byte>() + i * row.size_bytes());
  }
  return all;
}

Tensor ExactProduct(const Quantized& matrix, const Tensor& x, const GemmOptions& options) {
  const GemmCall call = Ok(MakeGemmCall(matrix, x, options));
  const reference::Activations operands = reference::QuantizeActivations(call);
  Tensor exact = Ok(Tensor::Zeros(DType::kFloat32, {call.m(), matrix.n}));
  for (int64_t n = 0; n < matrix.n; ++n) {
    const reference::WeightRow row(matrix.View(), n);
    for (int64_t m = 0; m < call.m(); ++m) {
      exact.mutable_data<float>()[m * matrix.n + n] =
          static_cast<float>(reference::GemmElement(call, operands, m, row).value);
    }
  }
  return exact;
}

double WorstRowError(const Tensor& y, const Tensor& exact) {
  const int64_t m = y.dim(0);
  const int64_t n = y.dim(1);
  const int64_t step = m / 30 | 1;
  double worst = 0;
  for (int64_t next = 0; next < m + step; next += step) {
    const int64_t row = std::min(next, m - 1);
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < n; ++i) {
      const double wanted = exact.FloatAt(row % exact.dim(0) * n + i);
      error = std::hypot(error, y.FloatAt(row * n + i) - wanted);
      norm = std::hypot(norm, wanted);
    }
    if (std::isnan(error)) return HUGE_VAL;
    worst = std::max(worst, error / norm);
  }
  return worst;
}

}  // namespace quantd::testing
