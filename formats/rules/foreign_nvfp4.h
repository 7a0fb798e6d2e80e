// Other tools' rules for NVFP4, bit for bit. They differ at ties, and on zero and tiny blocks.

#pragma once

#include <optional>

#include "formats/rules/nvfp4_block.h"
#include "formats/rules/rule.h"

namespace quantd::rules {

inline constexpr uint32_t kNvfp4Presets = PresetSet(Preset::kNvfp4, Preset::kNvfp4a16);

struct ModelOpt : RuleDefaults {
  static constexpr RuleInfo kInfo = {"modelopt", kNvfp4Presets};

  static std::optional<TensorScale> FitTensor(float largest, DType /*source_type*/) {
    return TensorScale{.value = ModelOptTensorScale(largest)};
  }

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const float unit = setting.tensor_scale.value;
    const float scale = DecodeE4m3(ModelOptBlock(range.Largest(), unit).scale_bits());
    return {{.scale = scale}, {.step = scale * unit, .rounding = Rounding::kE2m1}};
  }
};

// With exact reciprocals, where TensorRT-LLM's kernel takes approximate ones.
struct TrtLlm : RuleDefaults {
  static constexpr RuleInfo kInfo = {"trtllm", kNvfp4Presets};

  static std::optional<TensorScale> FitTensor(float largest, DType /*source_type*/) {
    return TensorScale{.value = largest == 0 ? 1 : kNvfp4Max / largest, .divides = true};
  }

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const float global = setting.tensor_scale.value;
    const float scale = RoundTo(DType::kE4m3, global * (range.Largest() * (1 / kE2m1Max)));
    const float step = scale * (1 / global);
    const bool multiplies = IsFinite(1 / step);
    return {{.scale = scale},
            {.step = multiplies ? 1 / step : step,
             .multiplies = multiplies,
             .rounding = Rounding::kE2m1}};
  }
};

struct CompressedTensorsNvfp4 : RuleDefaults {
  static constexpr RuleInfo kInfo = {"compressed_tensors", kNvfp4Presets};

  static std::optional<TensorScale> FitTensor(float largest, DType source_type) {
    const float global = RoundTo(source_type, RoundTo(source_type, 1 / largest) * kNvfp4Max);
    return TensorScale{.value = IsFinite(global) ? global : 1, .divides = true};
  }

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const float global = setting.tensor_scale.value;
    const float wanted = global * RoundTo(setting.source_type, range.Largest() / kE2m1Max);
    const float rounded = RoundTo(DType::kE4m3, wanted);
    const float scale = rounded == 0 ? 0.125F : rounded;
    return {{.scale = scale}, {.step = scale / global, .rounding = Rounding::kE2m1}};
  }
};

}  // namespace quantd::rules
