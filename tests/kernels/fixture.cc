#include "tests/kernels/fixture.h"

#include <algorithm>
#include <utility>

namespace quantd::testing {

Quantized MatrixOf(const MatrixKind& kind, int64_t n, int64_t k) {
  return Ok(reference::RandomMatrix(kind, n, k, n + k));
}

Tensor Gaussian(DType dtype, Shape shape, float deviation) {
  const uint64_t seed = shape.empty() ? 0 : shape.front();
  return Ok(reference::RandomTensor(dtype, std::move(shape), seed, deviation));
}

Tensor Filled(DType dtype, int64_t rows, int64_t columns,
              const std::function<float(int64_t, int64_t)>& value) {
  Tensor tensor = Ok(Tensor::Zeros(dtype, {rows, columns}));
  for (int64_t i = 0; i < tensor.size(); ++i) {
    StoreFloat(dtype, tensor.mutable_data(), i, value(i / columns, i % columns));
  }
  return tensor;
}

Tensor Rows(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t row_bytes = tensor.size_bytes() / tensor.dim(0);
  const auto bytes = tensor.bytes().subspan(first * row_bytes, count * row_bytes);
  return Ok(Ok(Tensor::Wrap(tensor.dtype(), {count, tensor.dim(1)}, bytes, nullptr)).Clone());
}

Resident::Resident(Device& device, Quantized matrix, const std::optional<Tensor>& bias)
    : device_(device),
      matrix_(std::move(matrix)),
      weight_(Ok(device.Load(matrix_, bias, trace_))) {}

Tensor Resident::Times(const Tensor& x, const GemmOptions& options) {
  return Ok(device_.Gemm(*weight_, Ok(MakeGemmCall(matrix_, x, options)), trace_));
}

::testing::AssertionResult Resident::IsRight(const Tensor& x, const GemmOptions& options,
                                             int64_t least_elements) {
  constexpr int64_t kMostProducts = 1 << 19;
  const GemmCall call = Ok(MakeGemmCall(matrix_, x, options));
  const Tensor y = Times(x, options);
  const absl::Status status = reference::CheckGemm(
      matrix_, call, y,
      {std::max(kMostProducts / matrix_.k, least_elements), Fp8SumInputs(kernel())});
  if (status.ok()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << kernel() << ", x " << x.Describe() << ", N = " << matrix_.n << ": " << status.message();
}

}  // namespace quantd::testing
