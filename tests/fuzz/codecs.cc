#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/log/check.h"
#include "formats/layouts/layout.h"
#include "formats/validate.h"
#include "kernels/reference/random.h"
#include "tests/fuzz/choices.h"
#include "tests/fuzz/targets.h"

namespace quantd::fuzz {
namespace {

constexpr int64_t kMaxTensorBytes = 1 << 18;

// A matrix, and its tensors in a layout that holds it.
struct Sample {
  Quantized matrix;
  std::string_view layout;
  TensorMap tensors;
};

// Every kind of matrix in every layout that takes it, at the smallest of a few shapes.
std::vector<Sample> MakeSamples() {
  constexpr std::pair<int, int> kShapes[] = {{3, 40},   {8, 72},   {8, 256},   {32, 64},
                                             {64, 128}, {64, 256}, {128, 256}, {256, 256}};
  std::vector<Sample> samples;
  for (const reference::MatrixKind& kind : reference::EveryMatrixKind()) {
    for (const std::string_view layout : LayoutsOf(kind.scheme.preset)) {
      for (const auto& [n, k] : kShapes) {
        const absl::StatusOr<Quantized> matrix = reference::RandomMatrix(kind, n, k, 1);
        if (!matrix.ok() || !Validate(*matrix).ok()) continue;
        const absl::StatusOr<Packed> packed = Pack(*matrix, layout);
        if (!packed.ok()) continue;
        samples.push_back({*matrix, layout, packed->tensors});
        break;
      }
    }
  }
  return samples;
}

// Changes the contents of `tensor`, or its type or shape while keeping what bytes fit.
void Damage(Tensor& tensor, Choices& choices) {
  DType dtype = tensor.dtype();
  Shape shape = tensor.shape();
  const int how = static_cast<int>(choices.Below(8));
  if (how == 3) dtype = static_cast<DType>(choices.Below(static_cast<int>(DType::kInt64) + 1));
  if (how == 4) std::ranges::reverse(shape);
  if (how == 5) shape.resize(choices.Below(5), 1);
  if (how >= 6 && !shape.empty()) {
    for (int i = 5; i < how; ++i) {
      int64_t& extent = choices.From(shape);
      extent = choices.Near(extent);
    }
  }
  if (ByteSize(dtype, shape).value_or(kMaxTensorBytes) >= kMaxTensorBytes) return;
  Tensor changed = *Tensor::Zeros(dtype, shape);
  const std::span bytes(changed.mutable_data<std::byte>(), changed.bytes().size());
  std::copy_n(tensor.bytes().begin(), std::min(bytes.size(), tensor.bytes().size()), bytes.begin());
  if (how < 3) choices.Scribble(bytes);
  tensor = changed;
}

// Compares the edges of the matrices and a spread of positions within.
void CheckSameValues(const Quantized& a, const Quantized& b) {
  CHECK(a.n == b.n && a.k == b.k);
  const QuantizedView first = a.View();
  const QuantizedView second = b.View();
  // Only NVFP4's tensor scale may be rounded, once; Dequantize then rounds twice more.
  const float tolerance = a.tensor_scale == b.tensor_scale ? 0 : 0x1p-21F;
  for (int64_t i = 0; i < 256; ++i) {
    const int64_t n = (a.n - 1 + i * 37) % a.n;
    const int64_t k = (a.k - 1 + i * 101) % a.k;
    const float x = DequantizedAt(first, n, k);
    const float y = DequantizedAt(second, n, k);
    CHECK(x == y || std::abs(x - y) <= tolerance * std::max(std::abs(x), 0x1p-100F))
        << x << " became " << y << " at " << n << ", " << k;
  }
}

void CheckRoundTrip(const Quantized& matrix, Choices& choices) {
  const std::vector<std::string_view> layouts = LayoutsOf(matrix.scheme.preset);
  const std::string_view layout = choices.From(layouts);
  const absl::StatusOr<Packed> packed = Pack(matrix, layout);
  if (!packed.ok()) {
    CHECK(absl::IsInvalidArgument(packed.status())) << packed.status();
    return;
  }
  const absl::StatusOr<Unpacked> back = Unpack(packed->tensors, layout, {matrix.n, matrix.k},
                                               {.name = std::string(Name(matrix.scheme.preset))});
  CHECK_OK(back) << layout << " cannot read its own " << Describe(matrix.scheme);
  CheckSameValues(matrix, back->matrix);
}

absl::StatusOr<Quantized> DamagedPlainForm(Quantized matrix, Choices& choices) {
  for (int steps = static_cast<int>(choices.Below(3)); steps >= 0; --steps) {
    std::optional<Tensor>& tensor = matrix.*choices.From(kOptionalTensors).member;
    Damage(tensor ? *tensor : matrix.codes, choices);
  }
  if (matrix.tensor_scale && choices.OneIn(2)) {
    choices.Scribble(std::as_writable_bytes(std::span(&matrix.tensor_scale->value, 1)));
    matrix.tensor_scale->divides = choices.OneIn(2);
  }
  if (absl::Status status = Validate(matrix); !status.ok()) return status;
  return matrix;
}

absl::StatusOr<Quantized> UnpackDamaged(Sample sample, const Sample& other, Choices& choices) {
  for (int steps = static_cast<int>(choices.Below(4)); steps > 0; --steps) {
    if (choices.OneIn(8)) {
      const auto& [name, tensor] = choices.From(other.tensors);
      sample.tensors[name] = tensor;
    } else if (sample.tensors.size() > 1 && choices.OneIn(8)) {
      sample.tensors.erase(std::string(choices.From(sample.tensors).first));
    } else {
      Damage(choices.From(sample.tensors).second, choices);
    }
  }
  Shape shape = {sample.matrix.n, sample.matrix.k};
  for (int64_t& extent : shape) extent = choices.OneIn(8) ? choices.Near(extent) : extent;
  if (choices.OneIn(3)) shape.clear();
  SchemeSpec hint = SpecOf((choices.OneIn(8) ? other : sample).matrix.scheme);
  if (choices.OneIn(8)) hint.group_size = choices.Near(hint.group_size);
  if (choices.OneIn(2)) hint = {};
  absl::StatusOr<Unpacked> unpacked =
      Unpack(sample.tensors, (choices.OneIn(16) ? other : sample).layout, shape, hint);
  if (!unpacked.ok()) return unpacked.status();
  CHECK_OK(Validate(unpacked->matrix));
  return unpacked->matrix;
}

}  // namespace

bool Codecs(std::span<const uint8_t> input) {
  static const absl::NoDestructor<std::vector<Sample>> kSamples(MakeSamples());
  Choices choices(input);
  const Sample& sample = choices.From(*kSamples);
  const Sample& other = choices.From(*kSamples);
  const absl::StatusOr<Quantized> matrix = choices.OneIn(4)
                                               ? DamagedPlainForm(sample.matrix, choices)
                                               : UnpackDamaged(sample, other, choices);
  if (!matrix.ok()) {
    CHECK(absl::IsInvalidArgument(matrix.status())) << matrix.status();
    return false;
  }
  CheckRoundTrip(*matrix, choices);
  return true;
}

}  // namespace quantd::fuzz
