#include "kernels/reference/gemm.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <span>

#include "absl/strings/str_format.h"
#include "formats/parallel.h"

namespace quantd::reference {
namespace {

constexpr double kFloat32Roundoff = 0x1p-24;

float LargestFinite(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    if (IsFinite(value)) largest = std::max(largest, std::fabs(value));
  }
  return largest;
}

void QuantizeRow(const RowQuantizer& quantizer, ActivationType type, std::span<float> row) {
  if (type != ActivationType::kNvfp4) {
    for (float& value : row) value = quantizer.Operand(value);
    return;
  }
  for (size_t start = 0; start < row.size(); start += kNvfp4GroupSize) {
    const std::span<float> values = row.subspan(start, kNvfp4GroupSize);
    const ModelOptBlock block = quantizer.Nvfp4Block(LargestFinite(values));
    for (float& value : values) value = block.Operand(value);
  }
}

// How far a float32 sum of `count` products can be from the exact one, as a share of the sum of
// their magnitudes. Rounding errors of either sign grow with the root of the count. Tensor cores
// truncate instead, which adds up to two roundoffs of one sign for each instruction of 16 products.
double SumTolerance(ActivationType type, int64_t count) {
  if (type == ActivationType::kInt8) return 0;
  const auto terms = static_cast<double>(count);
  const double tolerance = (16 + 2 * std::sqrt(terms) + terms / 8) * kFloat32Roundoff;
  // FP8 tensor cores keep 13 bits below the largest product of an instruction.
  return type == ActivationType::kE4m3 ? tolerance + 0x1p-12 : tolerance;
}

// Narrowing never reverses an order, so the rounded ends of the interval bound the result.
bool Agrees(float actual, const Exact& exact, DType dtype) {
  if (std::isnan(exact.value)) return std::isnan(actual);
  if (std::isinf(exact.value)) return actual == exact.value;
  return actual >= RoundTo(dtype, static_cast<float>(exact.value - exact.tolerance)) &&
         actual <= RoundTo(dtype, static_cast<float>(exact.value + exact.tolerance));
}

}  // namespace

Activations QuantizeActivations(const GemmCall& call) {
  const int64_t k = call.x.dim(1);
  Activations result{std::vector<float>(call.x.size()), std::vector<float>(call.m())};
  for (int64_t i = 0; i < call.x.size(); ++i) result.operands[i] = call.x.FloatAt(i);
  const float tensor_largest = LargestFinite(result.operands);
  for (int64_t m = 0; m < call.m(); ++m) {
    const std::span<float> row = std::span(result.operands).subspan(m * k, k);
    if (call.marks_nonfinite_rows && !std::ranges::all_of(row, IsFinite)) {
      std::ranges::fill(row, 0);
      result.scales[m] = QuietNan();
      continue;
    }
    const bool per_tensor = call.activations.scaling == InputScaling::kPerTensor;
    const RowQuantizer quantizer(call.activations,
                                 per_tensor ? tensor_largest : LargestFinite(row));
    QuantizeRow(quantizer, call.activations.type, row);
    result.scales[m] = quantizer.scale();
  }
  return result;
}

Exact GemmElement(const QuantizedView& w, const GemmCall& call, const Activations& x, int64_t m,
                  int64_t n) {
  double sum = 0;
  double magnitude = 0;
  for (int64_t k = 0; k < w.k; ++k) {
    const double product = double{x.operands[m * w.k + k]} * GemmOperandAt(w, n, k);
    sum += product;
    magnitude += std::fabs(product);
  }
  const double factor = double{ChannelScale(w, n)} * x.scales[m] * call.alpha;
  const double value = sum * factor + (call.bias ? call.bias->FloatAt(n) : 0);
  // The epilogue rounds the sum, three products and the addition of the bias.
  const double epilogue = (4 * std::fabs(sum * factor) + std::fabs(value)) * kFloat32Roundoff;
  const double summing = SumTolerance(call.activations.type, w.k) * magnitude * std::fabs(factor);
  return {value, summing + epilogue};
}

absl::Status CheckGemm(const Quantized& matrix, const GemmCall& call, const Tensor& y,
                       int64_t row_step, int64_t column_step) {
  if (y.dtype() != call.out_dtype || y.shape() != call.y_shape) {
    return absl::InternalError(absl::StrFormat("y is %s, expected %s %s", y.Describe(),
                                               Name(call.out_dtype), ShapeText(call.y_shape)));
  }
  if (call.m() == 0) return absl::OkStatus();
  const QuantizedView w = matrix.View();
  const Activations x = QuantizeActivations(call);
  const int64_t rows = CeilDiv(call.m() - 1, row_step) + 1;
  const int64_t columns = CeilDiv(w.n - 1, column_step) + 1;
  std::mutex mutex;
  absl::Status status;
  ParallelFor(rows * columns, w.k, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t m = std::min(i / columns * row_step, call.m() - 1);
      const int64_t n = std::min(i % columns * column_step, w.n - 1);
      const Exact exact = GemmElement(w, call, x, m, n);
      const float actual = y.FloatAt(m * w.n + n);
      if (Agrees(actual, exact, y.dtype())) continue;
      const std::scoped_lock lock(mutex);
      status.Update(
          absl::InternalError(absl::StrFormat("y[%d, %d] is %.9g, expected %.9g within %.3g", m, n,
                                              actual, exact.value, exact.tolerance)));
      return;
    }
  });
  return status;
}

}  // namespace quantd::reference
