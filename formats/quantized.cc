#include "formats/quantized.h"

namespace quantd {

DType Quantized::float_type() const {
  if (scheme.preset == Preset::kW16a16) return codes.dtype();
  return scales ? scales->dtype() : DType::kFloat16;
}

DType Quantized::weight_type() const {
  if (IsMxfp4(scheme.preset)) return DType::kBFloat16;
  return IsNvfp4(scheme.preset) ? DType::kFloat32 : float_type();
}

int64_t Quantized::size_bytes() const {
  int64_t total = codes.size_bytes();
  for (const QuantizedField& field : kOptionalTensors) {
    if (const std::optional<Tensor>& tensor = this->*field.member) total += tensor->size_bytes();
  }
  return total;
}

DType CodesType(Preset preset, DType float_type) {
  switch (CodeTypeOf(preset)) {
    case CodeType::kInt4:
    case CodeType::kE2m1:
    case CodeType::kUInt8:
      return DType::kUInt8;
    case CodeType::kInt8:
      return DType::kInt8;
    case CodeType::kE4m3:
      return DType::kE4m3;
    case CodeType::kHalf:
      break;
  }
  return float_type;
}

Shape CodesShape(const Scheme& scheme, int64_t n, int64_t k) {
  const int64_t stored = scheme.sparsity == Sparsity::kTwoOfFour ? k / 2 : k;
  return {n, CodeBits(scheme.preset) == 4 ? CeilDiv(stored, 2) : stored};
}

Shape ScalesShape(const Scheme& scheme, int64_t n, int64_t k) {
  return {CeilDiv(n, int64_t{1} << ScaleRowShift(scheme)), GroupCount(scheme, k)};
}

}  // namespace quantd
