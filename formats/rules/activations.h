// How a GEMM quantizes its activations, for host and GPU alike.
//
// A row x becomes operands x' and a factor s with x ~ x' * s. The operands are int8 values, e4m3
// values, or NVFP4 codes times their block's scale; all are exact in float16. Only where every
// block has a scale of its own are they float32 numbers, with a factor of 1.

#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "formats/dtype.h"
#include "formats/rules/nvfp4_block.h"
#include "formats/scheme.h"

namespace quantd {

// Where the factor comes from.
enum class InputScaling : uint8_t {
  kPerToken,
  kPerTensor,
  kStatic,
  kCompressedTensors,  // Per token, as compressed-tensors rounds.
  kTorchao,            // Per token, with torchao's floor under the scale. Only for int8.
  kPerBlock,           // Per kFp8BlockSize inputs of a token, as vLLM rounds. Only for e4m3.
};

struct ActivationRule {
  ActivationType type = ActivationType::kFloat;
  DType source = DType::kFloat16;
  InputScaling scaling = InputScaling::kPerToken;
  float static_scale = 1;

  // Whether SpanQuantizer applies it, and not RowQuantizer.
  QUANTD_HD bool by_spans() const {
    return scaling == InputScaling::kCompressedTensors || scaling == InputScaling::kPerBlock;
  }
  bool operator==(const ActivationRule&) const = default;
};

// compressed-tensors rounds a scale to the source's type, and replaces 0 by that type's epsilon.
QUANTD_HD float CompressedTensorsScale(DType type, float wanted) {
  const float scale = RoundTo(type, wanted);
  if (scale != 0) return scale;
  if (type == DType::kFloat16) return 0x1p-10F;
  return type == DType::kBFloat16 ? 0x1p-7F : 0x1p-23F;
}

// What vLLM multiplies a block by before it rounds it to e4m3. `least` stands in for a smaller
// magnitude.
QUANTD_HD float VllmMultiplier(float largest, float least = 1e-12F) {
  return 1 / fmaxf(largest, least) * kE4m3Max;
}

// The quantizer of the inputs of a row that share a scale, under kCompressedTensors and
// kPerBlock.
class SpanQuantizer {
 public:
  QUANTD_HD static int64_t SpanInputs(const ActivationRule& rule, int64_t k) {
    return rule.scaling == InputScaling::kPerBlock ? kFp8BlockSize : k;
  }

  // `largest` is the largest magnitude of the span, which is finite.
  QUANTD_HD SpanQuantizer(const ActivationRule& rule, float largest)
      : rule_(rule),
        factor_(rule.scaling == InputScaling::kPerBlock
                    ? VllmMultiplier(largest, kLeastBlock)
                    : CompressedTensorsScale(
                          rule.source,
                          largest / (rule.type == ActivationType::kInt8 ? 127.5F : kE4m3Max))) {}

  // That of the row.
  QUANTD_HD float scale() const { return rule_.scaling == InputScaling::kPerBlock ? 1 : factor_; }

  // Under kPerBlock, the two factors of an operand.
  QUANTD_HD float BlockCode(float x) const { return RoundTo(DType::kE4m3, BeforeE4m3(x)); }
  QUANTD_HD float block_scale() const { return 1 / factor_; }
  QUANTD_HD float BeforeE4m3(float x) const { return x * factor_; }

  QUANTD_HD float Operand(float x) const {
    if (rule_.scaling == InputScaling::kPerBlock) return BlockCode(x) * block_scale();
    const float quotient = RoundTo(rule_.source, x / factor_);
    if (rule_.type == ActivationType::kInt8) return rintf(Clamp(quotient, -128, 127));
    return RoundTo(DType::kE4m3, quotient);
  }

 private:
  // vLLM's own floor would lose small activations. This one only keeps the scale a normal number.
  static constexpr float kLeastBlock = 0x1p-117F;

  ActivationRule rule_;
  float factor_;
};

// The quantizer of one row, under the other rules.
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
    const E4m3Terms terms = e4m3_terms();
    return RoundTo(DType::kE4m3, x * terms.before / terms.divisor * terms.after);
  }

  // Before it is rounded, an e4m3 operand is x * before / divisor * after.
  struct E4m3Terms {
    float before, divisor, after;
  };
  // Of the 448 in x * 448 / largest, so that the product cannot overflow.
  static constexpr float kHeldBack = 512;
  QUANTD_HD E4m3Terms e4m3_terms() const {
    if (rule_.scaling == InputScaling::kStatic || largest_ == 0) return {1, scale_, 1};
    return {kE4m3Max / kHeldBack, largest_, kHeldBack};
  }

  // The quantizer of one block of 16, whose largest magnitude is `block_largest`.
  QUANTD_HD ModelOptBlock Nvfp4Block(float block_largest) const { return {block_largest, scale_}; }

 private:
  QUANTD_HD static float Fit(const ActivationRule& rule, float largest) {
    if (rule.scaling == InputScaling::kStatic) return rule.static_scale;
    if (rule.type == ActivationType::kFloat || rule.source == DType::kE4m3) return 1;
    if (rule.type == ActivationType::kInt8) {
      const float scale = RoundTo(rule.source, largest / 127);
      const float floor = RoundTo(rule.source, 1e-5F);
      if (scale >= floor) return scale;
      if (rule.scaling == InputScaling::kTorchao || largest == 0) return floor;
      // Below torchao's floor a float16 has too few bits for a scale.
      return fmaxf(rule.source == DType::kFloat16 ? largest / 127 : scale, FLT_MIN);
    }
    if (rule.type == ActivationType::kNvfp4) return ModelOptTensorScale(largest);
    return largest == 0 ? 1 : largest / kE4m3Max;
  }

  ActivationRule rule_;
  float largest_;
  float scale_;
};

}  // namespace quantd
