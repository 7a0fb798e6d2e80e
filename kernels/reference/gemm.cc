#include "kernels/reference/gemm.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numbers>
#include <numeric>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "formats/parallel.h"
#include "kernels/kernel_table.h"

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

// Narrowing never reverses an order, so the rounded ends of the interval bound the result.
bool Agrees(float actual, double exact, double tolerance, DType dtype) {
  if (std::isnan(exact)) return std::isnan(actual);
  if (std::isinf(exact)) return actual == exact;
  return actual >= RoundTo(dtype, static_cast<float>(exact - tolerance)) &&
         actual <= RoundTo(dtype, static_cast<float>(exact + tolerance));
}

// Steps of the golden ratio spread evenly however many are taken, and never repeat if they have no
// factor in common with the size.
std::vector<int64_t> SpreadIndices(int64_t size, int64_t count) {
  auto step = static_cast<int64_t>(static_cast<double>(size) / std::numbers::phi);
  while (std::gcd(step, size) != 1) ++step;
  std::vector<int64_t> indices(std::min(size, count));
  int64_t next = size - 1;
  for (int64_t& index : indices) index = std::exchange(next, (next + step) % size);
  return indices;
}

}  // namespace

Activations QuantizeActivations(const GemmCall& call) {
  const int64_t k = call.x.dim(1);
  Activations result{std::vector<float>(call.x.size()), std::vector<float>(call.m())};
  const auto row_of = [&](int64_t m) { return std::span(result.operands).subspan(m * k, k); };
  std::vector<float> largest(call.m());
  ParallelFor(call.m(), k, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * k; i < end * k; ++i) result.operands[i] = call.x.FloatAt(i);
    for (int64_t m = begin; m < end; ++m) largest[m] = LargestFinite(row_of(m));
  });
  if (call.activations.scaling == InputScaling::kPerTensor) {
    std::ranges::fill(largest, LargestFinite(largest));
  }
  ParallelFor(call.m(), k, [&](int64_t begin, int64_t end) {
    for (int64_t m = begin; m < end; ++m) {
      if (call.marks_nonfinite_rows && !std::ranges::all_of(row_of(m), IsFinite)) {
        std::ranges::fill(row_of(m), 0);
        result.scales[m] = QuietNan();
        continue;
      }
      const RowQuantizer quantizer(call.activations, largest[m]);
      QuantizeRow(quantizer, call.activations.type, row_of(m));
      result.scales[m] = quantizer.scale();
    }
  });
  return result;
}

WeightRow::WeightRow(const QuantizedView& w, int64_t n)
    : n(n), scale(ChannelScale(w, n)), operands(w.k) {
  GroupParams params;
  for (int64_t k = 0, group = -1; k < w.k; ++k) {
    if (GroupOf(w, k) != group) {
      group = GroupOf(w, k);
      params = ParamsOf(w, n, group);
    }
    operands[k] = GemmOperand(w.scheme, w.float_type, CodeAt(w, n, k), params);
  }
}

Exact GemmElement(const GemmCall& call, const Activations& x, int64_t m, const WeightRow& w) {
  const float* row = x.operands.data() + m * std::ssize(w.operands);
  double sum = 0;
  double magnitude = 0;
  for (size_t k = 0; k < w.operands.size(); ++k) {
    const double product = double{row[k]} * w.operands[k];
    sum += product;
    magnitude += std::fabs(product);
  }
  const double factor = double{w.scale} * x.scales[m] * call.alpha;
  return {sum * factor + (call.bias ? call.bias->FloatAt(w.n) : 0), magnitude * std::fabs(factor)};
}

double Tolerance(const Exact& exact, const GemmCall& call, std::string_view kernel) {
  // The epilogue rounds the sum and three products, and then the addition of the bias.
  double roundoffs = 4;
  if (call.activations.type != ActivationType::kInt8) {
    // Rounding errors of either sign grow with the root of their number. Tensor cores truncate
    // instead, which adds up to two roundoffs of one sign for each instruction of 16 products.
    const auto k = static_cast<double>(call.x.dim(1));
    roundoffs += 16 + 2 * std::sqrt(k) + k / 8;
  }
  // FP8 tensor cores cut each of an instruction's 32 products off 13 bits below the largest.
  const double truncation = SumsOnFp8TensorCores(kernel) ? 32 * 0x1p-13 : 0;
  return (roundoffs * exact.magnitude + std::fabs(exact.value)) * kFloat32Roundoff +
         truncation * exact.magnitude;
}

absl::Status CheckGemm(const Quantized& matrix, const GemmCall& call, const Tensor& y,
                       const CheckOptions& options) {
  if (y.dtype() != call.out_dtype || y.shape() != call.y_shape) {
    return absl::InternalError(absl::StrFormat("y is %s, expected %s %s", y.Describe(),
                                               Name(call.out_dtype), ShapeText(call.y_shape)));
  }
  if (call.m() == 0) return absl::OkStatus();
  const QuantizedView w = matrix.View();
  const Activations x = QuantizeActivations(call);
  std::vector<int64_t> indices = SpreadIndices(y.size(), options.most_elements);
  std::ranges::sort(indices, {}, [&w](int64_t index) { return index % w.n; });
  std::mutex mutex;
  absl::Status status;
  ParallelFor(std::ssize(indices), w.k, [&](int64_t begin, int64_t end) {
    WeightRow row(w, indices[begin] % w.n);
    for (const int64_t index : std::span(indices).subspan(begin, end - begin)) {
      if (row.n != index % w.n) row = WeightRow(w, index % w.n);
      const Exact exact = GemmElement(call, x, index / w.n, row);
      const double tolerance = Tolerance(exact, call, options.kernel);
      if (Agrees(y.FloatAt(index), exact.value, tolerance, y.dtype())) continue;
      const std::scoped_lock lock(mutex);
      status.Update(absl::InternalError(
          absl::StrFormat("y[%d, %d] is %.9g, expected %.9g within %.3g", index / w.n, index % w.n,
                          y.FloatAt(index), exact.value, tolerance)));
      return;
    }
  });
  return status;
}

}  // namespace quantd::reference
