// quantd's own rule, for every scheme. docs/quantizing.md says what it promises.

#pragma once

#include <cfloat>
#include <cmath>
#include <optional>
#include <string_view>

#include "formats/rules/mxfp4_block.h"
#include "formats/rules/nvfp4_block.h"
#include "formats/rules/rule.h"

namespace quantd::rules {

inline constexpr std::string_view kOwnName = "quantd";

QUANTD_HD float LargestOf(DType wide_float) {
  if (wide_float == DType::kFloat16) return kFloat16Max;
  return wide_float == DType::kBFloat16 ? DecodeBFloat16(0x7F7F) : FLT_MAX;
}

// The least positive value of a wide float type that is not below `value`.
QUANTD_HD float RoundUpTo(DType wide_float, float value) {
  const float nearest = RoundTo(wide_float, value);
  if (nearest >= value && nearest > 0) return nearest;
  if (wide_float == DType::kFloat16) return DecodeFloat16(EncodeFloat16(nearest) + 1);
  if (wide_float == DType::kBFloat16) return DecodeBFloat16(EncodeBFloat16(nearest) + 1);
  return FLT_TRUE_MIN;
}

// Fits evenly spaced levels to a group that is not all zero, so that zero is a level and no weight
// is more than half a step from one. The step is a value of `step_type`, and `limit` is the largest
// magnitude that a weight can decode to.
QUANTD_HD Encoder FitLevels(const Setting& setting, Range range, DType step_type, float limit) {
  Encoder levels = IntegerEncoder(setting, /*step=*/0, DType::kFloat32);
  const float half_count = (levels.high - levels.low + 1) / 2;
  const float above = range.WithZero().high;
  const float below = fabsf(range.WithZero().low);
  float wanted = 0;  // Left at 0, the step is the finest that keeps the promise.
  if (range.low == range.high) {
    wanted = range.Largest() / (half_count / 2);  // Dividing by a power of two is exact.
  } else if (!setting.scheme.symmetric) {
    wanted = fmaxf(above / levels.high + below / levels.high, FLT_TRUE_MIN);
    levels.zero = fminf(rintf(below / wanted), levels.high);
  } else if (below == 0 || above == 0) {
    // Such weights may all crowd at the far end, so it gets a level of its own.
    wanted = fminf(fmaxf(above / (half_count - 1), below / half_count), limit / half_count);
  }
  const float finest =
      fmaxf(above / (levels.high - levels.zero + 0.5F), below / (levels.zero - levels.low + 0.5F));
  levels.step = fmaxf(RoundTo(step_type, wanted), RoundUpTo(step_type, finest));
  return levels;
}

// Gives up the levels that would decode to more than `limit`.
QUANTD_HD Encoder WithinLimit(Encoder levels, float limit) {
  const float reach = floorf(limit / levels.step);
  levels.low = fmaxf(levels.low, levels.zero - reach);
  levels.high = fminf(levels.high, levels.zero + reach);
  return levels;
}

// The multiplier that maps `largest` to `target`.
inline TensorScale ScaleInto(float target, float largest) {
  return {.value = largest == 0 ? 1 : fmaxf(largest / target, FLT_MIN)};
}

// w16a16 has no groups to fit: under every rule it is a plain cast.
struct OwnInteger : RuleDefaults {
  static constexpr RuleInfo kInfo = {
      kOwnName, PresetSet(Preset::kW4a16, Preset::kW8a16, Preset::kW8a8, Preset::kW16a16),
      Symmetry::kEither};

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    if (range.Largest() == 0) {
      return {SymmetricParams(setting.scheme.preset, 1),
              IntegerEncoder(setting, /*step=*/0, DType::kFloat32)};
    }
    const float limit = LargestOf(setting.scale_type);
    const Encoder levels = FitLevels(setting, range, setting.scale_type, limit);
    return {{.scale = levels.step, .zero = levels.zero}, WithinLimit(levels, limit)};
  }
};

// Group scales are at most 16, so that every code times its scale is an int8.
struct OwnW4a8 : RuleDefaults {
  static constexpr RuleInfo kInfo = {kOwnName, PresetSet(Preset::kW4a8)};

  QUANTD_HD static float ChannelScaleFor(const Setting& setting, Range range) {
    return fmaxf(Step(setting, range) / 16, FLT_MIN);
  }

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float channel_scale) {
    const float scale = setting.scheme.group_size == kPerChannel
                            ? 16
                            : RoundUpTo(DType::kFloat16, Step(setting, range) / channel_scale);
    const float step = scale * channel_scale;
    // The limit applies to Dequantize, which rounds the step to float16. A GEMM does not.
    Encoder levels =
        WithinLimit({.step = fmaxf(step, RoundTo(DType::kFloat16, step))}, kFloat16Max);
    levels.step = step;
    return {{.scale = scale}, levels};
  }

  QUANTD_HD static float Step(const Setting& setting, Range range) {
    return range.Largest() == 0 ? 0 : FitLevels(setting, range, DType::kFloat32, kFloat16Max).step;
  }
};

// The tensor scale spreads the weights over e4m3's range, to which a GEMM rounds them.
struct OwnW4afp8 : RuleDefaults {
  static constexpr RuleInfo kInfo = {kOwnName, PresetSet(Preset::kW4afp8), Symmetry::kEither};

  static std::optional<TensorScale> FitTensor(float largest, DType /*source_type*/) {
    return ScaleInto(kE4m3Max, largest);
  }

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const float unit = setting.tensor_scale.value;
    const Range scaled = {range.low / unit, range.high / unit};
    if (scaled.Largest() == 0) return {};
    Encoder levels = FitLevels(setting, scaled, DType::kFloat16, kFloat16Max);
    // Rounded as the scaled code is, so that the two cancel exactly at the zero point.
    const float offset = RoundTo(DType::kFloat16, (kInt4Zero - levels.zero) * levels.step);
    const GroupParams params = {.scale = levels.step, .offset = offset};
    levels.step *= unit;
    return {params, levels};
  }
};

// ModelOpt's rule, but for blocks so small that their scale is a coarse, subnormal e4m3.
struct OwnNvfp4 : RuleDefaults {
  static constexpr RuleInfo kInfo = {kOwnName, PresetSet(Preset::kNvfp4, Preset::kNvfp4a16)};
  // Half of the step from 4 to 6 past the last code.
  static constexpr float kReach = kE2m1Max + 1;

  static std::optional<TensorScale> FitTensor(float largest, DType /*source_type*/) {
    return ScaleInto(kNvfp4Max, largest);
  }

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const float unit = setting.tensor_scale.value;
    const uint8_t nearest = ModelOptBlock(range.Largest(), unit).scale_bits();
    float scale = DecodeE4m3(nearest);
    if (scale < kE4m3Max && range.Largest() > kReach * scale * unit) {
      scale = DecodeE4m3(nearest + 1);
    }
    return {{.scale = scale}, {.step = scale * unit, .rounding = Rounding::kE2m1}};
  }
};

struct OwnFp8 : RuleDefaults {
  static constexpr RuleInfo kInfo = {kOwnName, PresetSet(Preset::kFp8)};
  // Half of the step from 416 to 448 past the last code.
  static constexpr float kReach = kE4m3Max + 16;

  QUANTD_HD static GroupFit Fit(const Setting& setting, Range range, float /*channel_scale*/) {
    const DType type = setting.scale_type;
    // However the scale rounds, the last code times it is then finite in the scale's type.
    const float largest = fminf(range.Largest(), LargestOf(type) * (1 - 0x1p-7F));
    float scale = largest == 0 ? 1 : RoundTo(type, largest / kE4m3Max);
    if (largest > kReach * scale) scale = RoundUpTo(type, largest / kE4m3Max);
    return {{.scale = scale}, {.step = scale, .rounding = Rounding::kE4m3}};
  }
};

// The least power of two that clips nothing by more than half a step.
struct OwnMxfp4 : RuleDefaults {
  static constexpr RuleInfo kInfo = {kOwnName, PresetSet(Preset::kMxfp4, Preset::kMxfp4afp8)};
  static constexpr float kMostScale = 0x1p125F;  // Every code times this is finite.

  QUANTD_HD static GroupFit Fit(const Setting& /*setting*/, Range range, float /*channel_scale*/) {
    const float largest = range.Largest();
    const float floor = Mxfp4Scale(largest, /*up=*/false);
    const bool clips = largest > OwnNvfp4::kReach * floor;
    return Mxfp4Fit(largest == 0 ? 1 : fminf(Mxfp4Scale(largest, clips), kMostScale));
  }
};

}  // namespace quantd::rules
