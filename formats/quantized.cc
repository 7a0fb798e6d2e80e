#include "formats/quantized.h"

namespace quantd {

DType Quantized::float_type() const {
  if (scheme.preset == Preset::kW16a16) return codes.dtype();
  return scales ? scales->dtype() : DType::kFloat16;
}

int64_t Quantized::size_bytes() const {
  int64_t total = codes.size_bytes();
  for (const QuantizedField& field : kOptionalTensors) {
    if (const std::optional<Tensor>& tensor = this->*field.member) total += tensor->size_bytes();
  }
  return total;
}

}  // namespace quantd
