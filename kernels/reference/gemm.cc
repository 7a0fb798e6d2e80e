#include "kernels/reference/gemm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "formats/experts.h"
#include "formats/parallel.h"
#include "formats/stack.h"
#include "formats/status.h"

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

// Returns the row's factor. Fills `block_scales`, unless that is empty.
float QuantizeSpans(const ActivationRule& rule, std::span<float> row,
                    std::span<float> block_scales) {
  const size_t inputs = SpanQuantizer::SpanInputs(rule, std::ssize(row));
  float scale = 1;
  for (size_t start = 0; start < row.size(); start += inputs) {
    const std::span<float> values = row.subspan(start, std::min(inputs, row.size() - start));
    const SpanQuantizer quantizer(rule, LargestFinite(values));
    for (float& value : values) value = quantizer.Operand(value);
    if (!block_scales.empty()) block_scales[start / inputs] = quantizer.block_scale();
    scale = quantizer.scale();
  }
  return scale;
}

// Narrowing never reverses an order, so the rounded ends of the interval bound the result.
bool Agrees(float actual, double exact, double tolerance, DType dtype) {
  if (std::isnan(exact)) return std::isnan(actual);
  if (std::isinf(exact)) return actual == exact;
  return actual >= RoundTo(dtype, static_cast<float>(exact - tolerance)) &&
         actual <= RoundTo(dtype, static_cast<float>(exact + tolerance));
}

// An FP8 instruction adds 32 products to its running sum. It cuts them all, and the result, off
// towards zero 13 bits below the largest. This adds up what that can take from positive terms and
// from negative ones, for a kernel with that Kernel::fp8_sum_inputs.
double Fp8Truncation(const Exact& exact, int sum_inputs) {
  constexpr int kProducts = 32;
  constexpr int kKeptBits = 13;
  if (sum_inputs == 0 || !std::isfinite(exact.magnitude)) return 0;
  // Such GPUs are untested, so they get the bound that holds in whatever order they add.
  if (sum_inputs == kProducts) return std::ldexp(kProducts * exact.magnitude, -kKeptBits);

  const auto aligned_as = [](float operand) { return std::max(std::fabs(operand), 0x1p-6F); };
  std::array<double, 2> lost = {};  // By sign.
  double sum = 0;
  for (size_t first = 0; first < exact.w.operands.size(); first += kProducts) {
    const size_t end = std::min(first + kProducts, exact.w.operands.size());
    if (first % sum_inputs == 0) sum = 0;
    double largest = std::fabs(sum);
    std::array<double, kProducts> products = {};
    for (size_t k = first; k < end; ++k) {
      const float x = exact.x.CodeAt(k);
      const float w = exact.w.CodeAt(k);
      sum += products.at(k - first) = double{x} * w;
      largest = std::max<double>(largest, aligned_as(x) * aligned_as(w));
    }
    const double slack = 1 + 1.0 / 16;  // The hardware's running sum is not the exact one.
    const double step =
        std::ldexp(1, std::ilogb(slack * std::max(largest, std::fabs(sum))) - kKeptBits);
    const double scale = double{exact.x.ScaleAt(first)} * exact.w.ScaleAt(first);
    for (const double product : products) {
      lost.at(product * scale < 0 ? 1 : 0) +=
          std::fmod(std::fabs(product), step) * std::fabs(scale);
    }
    for (double& of_sign : lost) of_sign += 2 * step * std::fabs(scale);
  }
  return std::ranges::max(lost) * std::fabs(exact.factor);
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
  const int64_t blocks =
      call.activations.scaling == InputScaling::kPerBlock ? CeilDiv(k, kFp8BlockSize) : 0;
  Activations result{std::vector<float>(call.x.size()), std::vector<float>(call.m()),
                     std::vector<float>(call.m() * blocks)};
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
      if (call.activations.by_spans()) {
        result.scales[m] =
            QuantizeSpans(call.activations, row_of(m),
                          std::span(result.block_scales).subspan(m * blocks, blocks));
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
      if (w.scheme.preset == Preset::kFp8 && w.scheme.grouped())
        block_scales.push_back(params.scale);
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
  const size_t blocks = x.block_scales.size() / x.scales.size();
  return {.value = sum * factor + (call.bias ? call.bias->FloatAt(w.n) : 0),
          .magnitude = magnitude * std::fabs(factor),
          .x = {std::span(row, w.operands.size()),
                std::span(x.block_scales).subspan(m * blocks, blocks)},
          .w = {w.operands, w.block_scales},
          .factor = factor};
}

double Tolerance(const Exact& exact, const GemmCall& call, int fp8_sum_inputs) {
  // The epilogue rounds the sum and three products, and then the addition of the bias.
  double roundoffs = 4;
  if (call.activations.type != ActivationType::kInt8) {
    // Rounding errors of either sign grow with the root of their number. Tensor cores truncate
    // instead, which adds up to two roundoffs of one sign for each instruction of 16 products.
    const auto k = static_cast<double>(call.x.dim(1));
    roundoffs += 16 + 2 * std::sqrt(k) + k / 8;
  }
  return (roundoffs * exact.magnitude + std::fabs(exact.value)) * kFloat32Roundoff +
         Fp8Truncation(exact, fp8_sum_inputs);
}

GemmSample::GemmSample(const Quantized& matrix, const GemmCall& call, const CheckOptions& options)
    : n_(matrix.n),
      dtype_(call.out_dtype),
      indices_(SpreadIndices(call.m() * n_, options.most_elements)),
      bounds_(indices_.size()) {
  const QuantizedView w = matrix.View();
  const Activations x = QuantizeActivations(call);
  std::ranges::sort(indices_, {}, [this](int64_t index) { return index % n_; });
  ParallelFor(std::ssize(indices_), w.k, [&](int64_t begin, int64_t end) {
    WeightRow row(w, indices_[begin] % n_);
    for (int64_t i = begin; i < end; ++i) {
      if (row.n != indices_[i] % n_) row = WeightRow(w, indices_[i] % n_);
      const Exact exact = GemmElement(call, x, indices_[i] / n_, row);
      bounds_[i] = {exact.value, Tolerance(exact, call, options.fp8_sum_inputs)};
    }
  });
}

absl::Status GemmSample::Check(absl::FunctionRef<float(size_t)> value) const {
  for (size_t i = 0; i < indices_.size(); ++i) {
    const auto [expected, tolerance] = bounds_[i];
    if (Agrees(value(i), expected, tolerance, dtype_)) continue;
    return absl::InternalError(absl::StrFormat("y[%d, %d] is %.9g, expected %.9g within %.3g",
                                               indices_[i] / n_, indices_[i] % n_, value(i),
                                               expected, tolerance));
  }
  return absl::OkStatus();
}

absl::Status CheckGemm(const Quantized& matrix, const GemmCall& call, const Tensor& y,
                       const CheckOptions& options) {
  if (y.dtype() != call.out_dtype || y.shape() != call.y_shape) {
    return absl::InternalError(absl::StrFormat("y is %s, expected %s %s", y.Describe(),
                                               Name(call.out_dtype), ShapeText(call.y_shape)));
  }
  if (call.m() == 0) return absl::OkStatus();
  const GemmSample sample(matrix, call, options);
  return sample.Check([&](size_t i) { return y.FloatAt(sample.indices()[i]); });
}

absl::Status CheckRoutedGemm(const Quantized& matrix, const ChainCall& call, const Tensor& y,
                             const CheckOptions& options) {
  if (y.dtype() != call.params.out_dtype || y.shape() != call.y_shape) {
    return absl::InternalError(absl::StrCat("y is ", y.Describe()));
  }
  std::map<int32_t, std::pair<std::vector<Tensor>, std::vector<Tensor>>> rows_of;
  for (int64_t row = 0; row < call.m(); ++row) {
    auto& [xs, ys] = rows_of[call.expert_ids->data<int32_t>()[row]];
    xs.push_back(call.x.Rows(row, 1));
    ys.push_back(y.Reshaped({call.m(), matrix.n}).Rows(row, 1));
  }
  for (const auto& [expert, rows] : rows_of) {
    ABSL_ASSIGN_OR_RETURN(const Tensor own_y, Concatenate(rows.second));
    if (expert < 0) {
      if (!FindFirst(own_y.size(), 1, [&](int64_t i) { return own_y.FloatAt(i) != 0; })) continue;
      return absl::InternalError("a row with the id -1 is not 0");
    }
    const Quantized own = ExpertOf(matrix, expert);
    GemmCall gemm{call.params.layers.front().products.front(), {}, own_y.shape()};
    gemm.alpha = own.tensor_scale.value_or(TensorScale{}).Apply(gemm.alpha);
    ABSL_ASSIGN_OR_RETURN(gemm.x, Concatenate(rows.first));
    if (const auto& bias = call.products.front().bias) gemm.bias = EntryOf(*bias, expert);
    ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("among the rows of expert ", expert, ", "),
                                  CheckGemm(own, gemm, own_y, options)));
  }
  return absl::OkStatus();
}

}  // namespace quantd::reference
