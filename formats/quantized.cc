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

DType CodesType(Preset preset, DType float_type) {
  if (CodeBits(preset) == 4) return DType::kUInt8;
  return CodeBits(preset) == 8 ? DType::kInt8 : float_type;
}

Shape CodesShape(const Scheme& scheme, int64_t n, int64_t k) {
  const int64_t stored = scheme.sparsity == Sparsity::kTwoOfFour ? k / 2 : k;
  return {n, CodeBits(scheme.preset) == 4 ? CeilDiv(stored, 2) : stored};
}

}  // namespace quantd
