// Other tools' rules for FP8 and MXFP4, bit for bit as they run on a CPU.

#pragma once

#include <cmath>

#include "formats/rules/activations.h"
#include "formats/rules/mxfp4_block.h"
#include "formats/rules/rule.h"

namespace quantd::rules {

struct CompressedTensorsFp8 : RuleDefaults {
  static constexpr RuleInfo kInfo = {"compressed_tensors", PresetSet(Preset::kFp8),
                                     Symmetry::kSymmetric, ScaleChoice::kSourceType};

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const float scale = CompressedTensorsScale(setting.source_type, range.Largest() / kE4m3Max);
    return {{.scale = scale},
            {.step = scale, .precision = setting.source_type, .rounding = Rounding::kE4m3}};
  }
};

struct Vllm : RuleDefaults {
  static constexpr RuleInfo kInfo = {"vllm", PresetSet(Preset::kFp8), Symmetry::kSymmetric,
                                     ScaleChoice::kFloat32};

  QUANTD_HD static GroupFit Fit(const Setting& /*setting*/, Range range, float /*channel_scale*/) {
    const float multiplier = VllmMultiplier(range.Largest());
    return {{.scale = 1 / multiplier},
            {.step = multiplier, .multiplies = true, .rounding = Rounding::kE4m3}};
  }
};

// The rule of the OCP specification, which saturates between 6 and 8.
struct TorchAoMxfp4 : RuleDefaults {
  static constexpr RuleInfo kInfo = {"torchao", PresetSet(Preset::kMxfp4, Preset::kMxfp4afp8)};

  QUANTD_HD static GroupFit Fit(const Setting& /*setting*/, Range range, float /*channel_scale*/) {
    return Mxfp4Fit(Mxfp4Scale(range.Largest(), /*up=*/false));
  }
};

struct CompressedTensorsMxfp4 : RuleDefaults {
  static constexpr RuleInfo kInfo = {"compressed_tensors",
                                     PresetSet(Preset::kMxfp4, Preset::kMxfp4afp8)};

  QUANTD_HD static GroupFit Fit(const Setting& /*setting*/, Range range, float /*channel_scale*/) {
    constexpr uint32_t kThreeQuarters = 0x600000;  // Of a float32's fraction.
    const float largest = range.Largest();
    return Mxfp4Fit(Mxfp4Scale(largest, (FloatToBits(largest) & 0x7FFFFF) >= kThreeQuarters));
  }
};

}  // namespace quantd::rules
