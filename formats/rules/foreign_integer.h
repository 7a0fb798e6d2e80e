// Other tools' rules for integer codes, bit for bit as they run on a CPU. Every rounding here is
// theirs, and so is every quirk.

#pragma once

#include <cmath>

#include "formats/rules/activations.h"
#include "formats/rules/rule.h"

namespace quantd::rules {

struct AutoAwq : RuleDefaults {
  static constexpr RuleInfo kInfo = {"autoawq", PresetSet(Preset::kW4a16), Symmetry::kAsymmetric,
                                     ScaleChoice::kSourceType};

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const DType type = setting.source_type;
    const float width = fmaxf(RoundTo(type, range.high - range.low), RoundTo(type, 1e-5F));
    const float scale = RoundTo(type, width / 15);
    const float zero = Clamp(-rintf(RoundTo(type, range.low / scale)), 0, 15);
    return {{.scale = scale, .zero = zero}, {.step = scale, .precision = type, .zero = zero}};
  }
};

struct AutoGptq : RuleDefaults {
  static constexpr RuleInfo kInfo = {"autogptq", PresetSet(Preset::kW4a16, Preset::kW8a16),
                                     Symmetry::kEither, ScaleChoice::kFloat16};

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    Range span = range.WithZero();
    if (setting.scheme.symmetric && span.low < 0) span = {-span.Largest(), span.Largest()};
    if (span.Largest() == 0) span = {-1, 1};
    Encoder encoder = IntegerEncoder(setting, /*step=*/0, DType::kFloat32);
    encoder.step = (span.high - span.low) / encoder.high;
    if (!setting.scheme.symmetric && encoder.step != 0) {
      encoder.zero = fminf(rintf(-span.low / encoder.step), encoder.high);
    }
    return {{.scale = RoundTo(DType::kFloat16, encoder.step), .zero = encoder.zero}, encoder};
  }
};

struct Marlin : RuleDefaults {
  static constexpr RuleInfo kInfo = {"marlin", PresetSet(Preset::kW4a16), Symmetry::kSymmetric,
                                     ScaleChoice::kFloat16};

  QUANTD_HD static GroupFit Fit(const Setting& /*setting*/, Range range, float /*channel_scale*/) {
    const float scale = RoundTo(DType::kFloat16, range.Largest() * (2.0F / 15));
    return {{.scale = scale}, {.step = scale, .precision = DType::kFloat16}};
  }
};

struct CompressedTensorsInteger : RuleDefaults {
  static constexpr RuleInfo kInfo = {"compressed_tensors",
                                     PresetSet(Preset::kW4a16, Preset::kW8a16, Preset::kW8a8),
                                     Symmetry::kEither, ScaleChoice::kSourceType};

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const DType type = setting.source_type;
    Encoder encoder = IntegerEncoder(setting, /*step=*/0, type);
    const float steps = encoder.high - encoder.low;
    const Range span = range.WithZero();
    if (setting.scheme.symmetric) {
      encoder.step = RoundTo(type, span.Largest() / (steps / 2));
    } else {
      // Its codes are signed, and it adds their zero point before it rounds.
      encoder.step = RoundTo(type, RoundTo(type, span.high - span.low) / steps);
      const float zero = RoundTo(type, -encoder.zero - RoundTo(type, span.low / encoder.step));
      encoder.shift = IsNan(zero) ? 0 : rintf(Clamp(zero, -encoder.zero, encoder.zero - 1));
    }
    encoder.step = CompressedTensorsScale(type, encoder.step);
    return {{.scale = encoder.step, .zero = encoder.zero + encoder.shift}, encoder};
  }
};

struct TorchAo : RuleDefaults {
  static constexpr RuleInfo kInfo = {
      "torchao", PresetSet(Preset::kW4a16, Preset::kW8a16, Preset::kW8a8, Preset::kW16a16),
      Symmetry::kSymmetric, ScaleChoice::kSourceType};

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const DType type = setting.source_type;
    const Preset preset = setting.scheme.preset;
    const float reach = CodeBits(preset) == 8 ? 127.5F : 7.5F;
    const float scale = fmaxf(RoundTo(type, range.Largest() / reach),
                              RoundTo(type, preset == Preset::kW8a8 ? 0x1p-23F : 1e-6F));
    const float reciprocal = RoundTo(type, 1 / scale);
    // Where the reciprocal overflows, torchao's codes are undefined.
    if (!IsFinite(reciprocal)) {
      return {{.scale = scale}, IntegerEncoder(setting, scale, DType::kFloat32)};
    }
    Encoder encoder = IntegerEncoder(setting, reciprocal, type);
    encoder.multiplies = true;
    return {{.scale = scale}, encoder};
  }
};

struct Qqq : RuleDefaults {
  static constexpr RuleInfo kInfo = {"qqq", PresetSet(Preset::kW4a8)};

  QUANTD_HD static float ChannelScaleFor(const Setting& setting, Range range) {
    const Encoder encoder = EncoderOf(setting, range);
    if (setting.scheme.group_size == kPerChannel || !IsFinite(encoder.step)) {
      return RoundTo(DType::kFloat16, encoder.step / 16);
    }
    // Codes rise with the weights, so the largest decoded magnitude is at one of the ends.
    const Range codes = {static_cast<float>(encoder.Code(range.low) - kInt4Zero),
                         static_cast<float>(encoder.Code(range.high) - kInt4Zero)};
    return RoundTo(DType::kFloat16, RoundTo(DType::kFloat16, codes.Largest() * encoder.step) / 127);
  }

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float channel_scale) {
    const Encoder encoder = EncoderOf(setting, range);
    return {
        {.scale = channel_scale == 0 ? 0 : RoundTo(DType::kFloat16, encoder.step / channel_scale)},
        encoder};
  }

  QUANTD_HD static Encoder EncoderOf(const Setting& setting, Range range) {
    if (setting.scheme.group_size != kPerChannel) return Marlin::Fit(setting, range, 1).encoder;
    return {.step = RoundTo(DType::kFloat16, range.Largest() / 7),
            .precision = DType::kFloat16,
            .low = 1};
  }
};

struct FastDeploy : RuleDefaults {
  static constexpr RuleInfo kInfo = {"fastdeploy", PresetSet(Preset::kW4afp8)};

  QUANTD_HD static GroupFit Fit(const Setting& /*setting*/, Range range, float /*channel_scale*/) {
    const float scale = RoundTo(DType::kFloat16, range.Largest() / 7);
    return {{.scale = scale}, {.step = scale, .rounding = Rounding::kTiesAway, .low = 1}};
  }
};

}  // namespace quantd::rules
