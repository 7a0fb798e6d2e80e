// Small matrices and tensors for the tests of formats/.

#pragma once

#include <cstdint>
#include <vector>

#include "formats/presets.h"
#include "formats/quantized.h"
#include "tests/support/matchers.h"

namespace quantd::testing {

// A valid matrix whose every tensor is random. `float_type` is that of the scales, where the scheme
// leaves a choice, or of 16-bit codes.
Quantized Sample(const SchemeSpec& spec, int64_t n, int64_t k, DType float_type = DType::kFloat16,
                 uint32_t seed = 1);

// The same matrix with its inputs shuffled among the groups.
Quantized WithActOrder(Quantized matrix);

// The same matrix with every code stored.
Quantized Densified(const Quantized& matrix);

// Every weight, as Dequantize gives it.
Tensor Weights(const Quantized& matrix, DType dtype = DType::kFloat32);

// `values` repeat until the tensor is full.
template <typename T>
Tensor Filled(DType dtype, const Shape& shape, const std::vector<T>& values) {
  Tensor tensor = Ok(Tensor::Zeros(dtype, shape));
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.mutable_data<T>()[i] = values[i % values.size()];
  return tensor;
}

Tensor Floats(DType dtype, const Shape& shape, const std::vector<float>& values);

// A copy with one element changed.
template <typename T>
Tensor With(const Tensor& tensor, int64_t index, T value) {
  Tensor copy = Ok(tensor.Clone());
  copy.mutable_data<T>()[index] = value;
  return copy;
}

}  // namespace quantd::testing
