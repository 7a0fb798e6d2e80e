// How a GEMM quantizes its activations, for host and GPU alike.
//
// A row x becomes operands x' and a factor s with x ~ x' * s. The operands are int8 values, e4m3
// values, or NVFP4 codes times their block's scale; all are exact in float16.

#pragma once

#include <cmath>
#include <cstdint>

#include "formats/dtype.h"
#include "formats/rules/nvfp4_block.h"
#include "formats/scheme.h"

namespace quantd {

// Where the factor comes from.
enum class InputScaling : uint8_t { kPerToken, kPerTensor, kStatic };

struct ActivationRule {
  ActivationType type = ActivationType::kFloat;
  DType source = DType::kFloat16;
  InputScaling scaling = InputScaling::kPerToken;
  float static_scale = 1;
};

// The quantizer of one row.
class RowQuantizer {
 public:
  // `largest` is the largest finite magnitude of the row, or of the tensor if scaling is per
  // tensor.
  QUANTD_HD RowQuantizer(const ActivationRule& rule, float largest)
      : rule_(rule), largest_(largest), scale_(Fit(rule, largest)) {}

  QUANTD_HD float scale() const { return scale_; }

  // The operand for a finite `x`, in every type but NVFP4.
  QUANTD_HD float Operand(float x) const {
    if (rule_.type == ActivationType::kFloat || rule_.source == DType::kE4m3) return x;
    if (rule_.type == ActivationType::kInt8) {
      // torchao keeps the roundings to the source type for bfloat16 only, whose scale has that
      // type.
      const bool narrow =
          rule_.source == DType::kBFloat16 && rule_.scaling != InputScaling::kStatic;
      const DType kept = narrow ? DType::kBFloat16 : DType::kFloat32;
      return Clamp(rintf(RoundTo(kept, x * RoundTo(kept, 1 / scale_))), -127, 127);
    }
    return RoundTo(DType::kE4m3, BeforeE4m3(x, [this](float a) { return a / e4m3_divisor(); }));
  }

  // An e4m3 operand before it is rounded. divide(a) is a / e4m3_divisor().
  template <typename Divide>
  QUANTD_HD float BeforeE4m3(float x, const Divide& divide) const {
    if (rule_.source == DType::kE4m3) return x;
    // x * 448 / largest, with the 512 held back so that the product cannot overflow.
    return divides_by_scale() ? divide(x) : divide(x * (kE4m3Max / 512)) * 512;
  }
  QUANTD_HD float e4m3_divisor() const { return divides_by_scale() ? scale_ : largest_; }

  // The quantizer of one block of 16, whose largest magnitude is `block_largest`.
  QUANTD_HD ModelOptBlock Nvfp4Block(float block_largest) const { return {block_largest, scale_}; }

 private:
  QUANTD_HD bool divides_by_scale() const {
    return rule_.scaling == InputScaling::kStatic || largest_ == 0;
  }

  QUANTD_HD static float Fit(const ActivationRule& rule, float largest) {
    if (rule.scaling == InputScaling::kStatic) return rule.static_scale;
    if (rule.type == ActivationType::kFloat || rule.source == DType::kE4m3) return 1;
    if (rule.type == ActivationType::kInt8) {
      return fmaxf(RoundTo(rule.source, largest / 127), RoundTo(rule.source, 1e-5F));
    }
    if (rule.type == ActivationType::kNvfp4) return ModelOptTensorScale(largest);
    return largest == 0 ? 1 : largest / kE4m3Max;
  }

  ActivationRule rule_;
  float largest_;
  float scale_;
};

}  // namespace quantd
