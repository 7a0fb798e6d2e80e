#include "tests/formats/samples.h"

#include <algorithm>
#include <random>

#include "formats/validate.h"

namespace quantd::testing {
namespace {

using enum DType;

Tensor RandomFloats(DType dtype, const Shape& shape, float low, std::mt19937& random) {
  Tensor tensor = Ok(Tensor::Zeros(dtype, shape));
  std::uniform_real_distribution<float> values(low, 2);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    StoreFloat(dtype, tensor.mutable_data(), i, values(random));
  }
  return tensor;
}

// `count` nibbles to a row, each drawn by `draw`; a spare one is 0.
template <typename Draw>
Tensor RandomNibbles(int64_t rows, int64_t count, const Draw& draw) {
  Tensor tensor = Ok(Tensor::Zeros(kUInt8, {rows, CeilDiv(count, 2)}));
  for (int64_t row = 0; row < rows; ++row) {
    uint8_t* bytes = tensor.mutable_data<uint8_t>() + row * tensor.dim(1);
    for (int64_t i = 0; i < count; ++i) bytes[i / 2] |= draw() << (4 * (i % 2));
  }
  return tensor;
}

Tensor RandomBytes(DType dtype, const Shape& shape, int low, int high, std::mt19937& random) {
  Tensor tensor = Ok(Tensor::Zeros(dtype, shape));
  std::generate_n(tensor.mutable_data<uint8_t>(), tensor.size(),
                  [&] { return low + random() % (high - low + 1); });
  return tensor;
}

// Keeps the blocks of a checkerboard.
void AddBlockIndices(Quantized& m) {
  std::vector<int64_t> starts = {0};
  std::vector<int64_t> columns;
  for (int64_t i = 0; i < m.n / m.scheme.block_size; ++i) {
    for (int64_t j = i % 2; j < m.k / m.scheme.block_size; j += 2) columns.push_back(j);
    starts.push_back(std::ssize(columns));
  }
  m.block_row_starts = Filled(kInt64, {std::ssize(starts)}, starts);
  m.block_columns = Filled(kInt64, {std::ssize(columns)}, columns);
}

void AddCodes(Quantized& m, DType float_type, std::mt19937& random) {
  Shape shape = CodesShape(m.scheme, m.n, m.k);
  const bool two_of_four = m.scheme.sparsity == Sparsity::kTwoOfFour;
  if (two_of_four) {
    constexpr int kLegal[] = {4, 8, 9, 12, 13, 14};
    m.kept_positions = RandomNibbles(m.n, m.k / 4, [&] { return kLegal[random() % 6]; });
  } else if (m.scheme.sparsity == Sparsity::kBlock) {
    AddBlockIndices(m);
    shape = {m.block_columns->size(), m.scheme.block_size, m.scheme.block_size};
  }
  if (CodeBits(m.scheme.preset) == 4) {
    m.codes = RandomNibbles(m.n, two_of_four ? m.k / 2 : m.k, [&] { return random() % 16; });
  } else {
    const DType type = CodesType(m.scheme.preset, float_type);
    m.codes = type == kInt8 || type == kUInt8 ? RandomBytes(type, shape, 0, 255, random)
                                              : RandomFloats(type, shape, -2, random);
  }
}

}  // namespace

Quantized Sample(const SchemeSpec& spec, int64_t n, int64_t k, DType float_type, uint32_t seed) {
  std::mt19937 random(seed);
  Quantized m{.scheme = Ok(ResolveScheme(spec, n, k)), .n = n, .k = k};
  AddCodes(m, float_type, random);
  const Preset preset = m.scheme.preset;
  const Shape groups = ScalesShape(m.scheme, n, k);
  if (preset == Preset::kMxfp4) {
    m.scales = RandomBytes(kUInt8, groups, 0, 252, random);
  } else if (IsNvfp4(preset)) {
    m.scales = RandomBytes(kE4m3, groups, 0, 0x7E, random);
    m.tensor_scale = TensorScale{0.3F};
  } else if (preset == Preset::kW4a8) {
    m.channel_scales = RandomFloats(kFloat32, {n}, 0.01F, random);
    if (groups[1] > 1) m.scales = RandomFloats(kFloat16, groups, 0.01F, random);
  } else if (preset != Preset::kW16a16) {
    m.scales = RandomFloats(float_type, groups, 0.01F, random);
  }
  if (!m.scheme.symmetric && IsWeightOnlyInteger(preset)) {
    m.zeros = RandomBytes(kUInt8, groups, 1, (1 << CodeBits(preset)) - 1, random);
  } else if (!m.scheme.symmetric) {
    m.offsets = RandomFloats(kFloat16, groups, -2, random);
  }
  FailUnlessOk(Validate(m));
  return m;
}

Quantized WithActOrder(Quantized matrix) {
  std::vector<int32_t> groups(matrix.k);
  for (int32_t k = 0; k < matrix.k; ++k) groups[k] = k / matrix.scheme.group_size;
  std::ranges::shuffle(groups, std::mt19937(2));
  matrix.g_idx = Filled(kInt32, {matrix.k}, groups);
  return matrix;
}

Quantized Densified(const Quantized& matrix) {
  const QuantizedView w = matrix.View();
  Quantized dense = matrix;
  dense.scheme.sparsity = Sparsity::kDense;
  dense.scheme.block_size = 0;
  dense.kept_positions = dense.block_row_starts = dense.block_columns = std::nullopt;
  dense.codes = Ok(Tensor::Zeros(matrix.codes.dtype(), CodesShape(dense.scheme, w.n, w.k)));
  const int bits = CodeBits(w.scheme.preset);
  for (int64_t n = 0; n < w.n; ++n) {
    uint8_t* row = dense.codes.mutable_data<uint8_t>() + n * CeilDiv(w.k * bits, 8);
    for (int64_t k = 0; k < w.k; ++k) {
      const uint32_t code = CodeAt(w, n, k);
      row[k * bits / 8] |= code << (k * bits % 8);
      if (bits == 16) row[2 * k + 1] = code >> 8;
    }
  }
  return dense;
}

Tensor Weights(const Quantized& matrix, DType dtype) {
  const QuantizedView w = matrix.View();
  Tensor weights = Ok(Tensor::Zeros(dtype, {w.n, w.k}));
  for (int64_t i = 0; i < weights.size(); ++i) {
    StoreFloat(dtype, weights.mutable_data(), i, DequantizedAt(w, i / w.k, i % w.k));
  }
  return weights;
}

Tensor Floats(DType dtype, const Shape& shape, const std::vector<float>& values) {
  return Ok(Filled(kFloat32, shape, values).Cast(dtype));
}

}  // namespace quantd::testing
