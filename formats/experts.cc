#include "formats/experts.h"

namespace quantd {
namespace {

Tensor EntryOf(const Tensor& tensor, int64_t index) {
  return tensor.Rows(index, 1).Reshaped({tensor.shape().begin() + 1, tensor.shape().end()});
}

}  // namespace

Quantized ExpertOf(const Quantized& matrix, int64_t expert) {
  Quantized own = matrix;
  if (matrix.experts == 0) return own;
  own.experts = 0;
  if (matrix.expert_scales && own.tensor_scale) {
    own.tensor_scale->value = matrix.expert_scales->FloatAt(expert);
  }
  own.expert_scales.reset();
  own.codes = EntryOf(matrix.codes, expert);
  for (const QuantizedField& field : kOptionalTensors) {
    if (std::optional<Tensor>& tensor = own.*field.member) tensor = EntryOf(*tensor, expert);
  }
  return own;
}

}  // namespace quantd
