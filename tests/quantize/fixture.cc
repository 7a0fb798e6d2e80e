#include "tests/quantize/fixture.h"

#include <algorithm>
#include <random>
#include <utility>

#include "formats/validate.h"

namespace quantd::testing {

Tensor MatrixOf(DType dtype, int64_t n, int64_t k,
                const std::function<float(int64_t, int64_t)>& value) {
  Tensor matrix = Ok(Tensor::Zeros(dtype, {n, k}));
  for (int64_t i = 0; i < n * k; ++i)
    StoreFloat(dtype, matrix.mutable_data(), i, value(i / k, i % k));
  return matrix;
}

Tensor ConstantMatrix(DType dtype, int64_t n, int64_t k, float value) {
  return MatrixOf(dtype, n, k, [&](int64_t, int64_t) { return value; });
}

Tensor GaussianMatrix(DType dtype, int64_t n, int64_t k, float sigma) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  return MatrixOf(dtype, n, k, [&](int64_t, int64_t) { return sigma * normal(random); });
}

Tensor RowOf(const std::vector<float>& values, int64_t k) {
  return MatrixOf(DType::kFloat32, 1, k,
                  [&](int64_t, int64_t i) { return i < std::ssize(values) ? values[i] : 0; });
}

Tensor Int32s(const std::vector<int32_t>& values) {
  Tensor tensor = Ok(Tensor::Zeros(DType::kInt32, {std::ssize(values)}));
  std::ranges::copy(values, tensor.mutable_data<int32_t>());
  return tensor;
}

Tensor CorrelatedInputs(int64_t rows, int64_t k) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  float level = 0;
  return MatrixOf(DType::kFloat32, rows, k, [&](int64_t, int64_t column) {
    level = 0.9F * level + 0.44F * normal(random);
    return level * static_cast<float>(1 + column * 7 % 5);
  });
}

Tensor HessianOf(const Tensor& inputs) {
  const int64_t k = inputs.dim(1);
  const auto* x = inputs.data<float>();
  return MatrixOf(DType::kFloat32, k, k, [&](int64_t i, int64_t j) {
    double sum = 0;
    for (int64_t row = 0; row < inputs.dim(0); ++row)
      sum += double{x[row * k + i]} * x[row * k + j];
    return sum;
  });
}

std::vector<SchemeSpec> DenseSchemes() {
  return {{"w4a16", 32},
          {"w4a16", 128, false},
          {"w4a16", -1},
          {"w4a8", 128},
          {"w4a8", -1},
          {"w4afp8", -1},
          {"w4afp8", 128, false},
          {"w4afp8", 128},
          {"nvfp4"},
          {"nvfp4a16"},
          {"w8a8"},
          {"w16a16"},
          {"w8a16", 64},
          {"w8a16", -1, false},
          {"fp8"},
          {"fp8", kPerTensor},
          {"fp8", 128},
          {"mxfp4"}};
}

absl::StatusOr<std::vector<QuantizeResult>> TryQuantize(Device& device, std::vector<Tensor> sources,
                                                        const QuantizeOptions& options) {
  const absl::StatusOr<QuantizeCall> plan = MakeQuantizeCall(std::move(sources), options);
  if (!plan.ok()) return plan.status();
  Trace trace;
  return device.Quantize(*plan, trace);
}

QuantizeResult QuantizeOn(Device& device, const Tensor& source, const QuantizeOptions& options) {
  QuantizeResult result = Ok(TryQuantize(device, {source}, options)).at(0);
  FailUnlessOk(Validate(result.matrix));
  return result;
}

Tensor DequantizeOn(Device& device, const Quantized& matrix, DType dtype) {
  Trace trace;
  return Ok(device.Dequantize(matrix, Ok(ChooseDequantizedType(matrix, dtype)), trace));
}

Tensor GemmOn(Device& device, const Quantized& matrix, const GemmCall& call) {
  Trace trace;
  return Ok(device.Gemm(*Ok(device.Load(matrix, std::nullopt, trace)), call, trace));
}

// The other GPU devices differ from "gpu" only in their GEMM kernels.
INSTANTIATE_TEST_SUITE_P(On, QuantizeTest, ::testing::Values("reference", "cpu", "gpu"),
                         [](const auto& device) { return device.param; });

}  // namespace quantd::testing
