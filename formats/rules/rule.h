// What a rounding rule is: a way to fit a group's parameters from its least and greatest weight.
//
// A rule is a struct of static members that derives from RuleDefaults and is listed in rules.h.
// It never sees single weights. It returns an Encoder instead, which is data, so that one loop on
// each device serves every rule.

#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "formats/decode.h"
#include "formats/dtype.h"
#include "formats/scheme.h"

namespace quantd::rules {

// The least and the greatest weight of a group; both 0 for an empty one.
struct Range {
  float low = 0;
  float high = 0;

  QUANTD_HD float Largest() const { return fmaxf(fabsf(low), fabsf(high)); }
  QUANTD_HD Range WithZero() const { return {low < 0 ? low : 0, high > 0 ? high : 0}; }
};

// What all the groups of a matrix have in common.
struct Setting {
  Scheme scheme;
  DType source_type = DType::kFloat16;
  DType scale_type = DType::kFloat16;  // For w16a16, the type of the codes.
  TensorScale tensor_scale;
  bool positive_scales = false;  // Whether a search must not make a scale negative.
};

enum class Rounding : uint8_t { kTiesToEven, kTiesAway, kE2m1, kE4m3 };

// Turns the weights of one group into codes. The defaults are those of symmetric int4.
struct Encoder {
  float step = 0;                     // At 0, every code is the one that means zero.
  bool multiplies = false;            // True if `step` holds the reciprocal.
  DType precision = DType::kFloat32;  // Of the arithmetic before the rounding.
  Rounding rounding = Rounding::kTiesToEven;
  float shift = 0;         // Added before the rounding.
  float zero = kInt4Zero;  // Added after it.
  float low = 0;
  float high = 15;

  QUANTD_HD int32_t Code(float weight) const {
    const float quotient = multiplies || step == 0 ? weight * step : weight / step;
    if (rounding == Rounding::kE2m1) return EncodeE2m1(quotient);
    const float value = RoundTo(precision, RoundTo(precision, quotient) + shift);
    if (rounding == Rounding::kE4m3) return EncodeE4m3(value);
    float whole = rintf(value);
    if (rounding == Rounding::kTiesAway && fabsf(value - whole) == 0.5F) {
      whole = value + copysignf(0.5F, value);
    }
    return static_cast<int32_t>(Clamp(whole + zero, low, high));
  }
};

// An encoder onto all the codes of a symmetric integer scheme.
QUANTD_HD Encoder IntegerEncoder(const Setting& setting, float step, DType precision) {
  if (CodeTypeOf(setting.scheme.preset) == CodeType::kInt8) {
    return {.step = step, .precision = precision, .zero = 0, .low = -128, .high = 127};
  }
  if (setting.scheme.preset == Preset::kW8a16) {
    return {.step = step, .precision = precision, .zero = kUInt8Zero, .high = 255};
  }
  return {.step = step, .precision = precision};
}

struct GroupFit {
  GroupParams params;  // Already rounded to the types that they are stored in.
  Encoder encoder;
};

enum class Symmetry : uint8_t { kSymmetric, kAsymmetric, kEither };  // kEither defaults to true.

// The type of the scales, in the schemes that leave a choice.
enum class ScaleChoice : uint8_t { kAny, kSourceType, kFloat16, kFloat32 };

template <typename... Presets>
constexpr uint32_t PresetSet(Presets... presets) {
  return ((1U << static_cast<uint32_t>(presets)) | ...);
}

// The requests that a rule answers. One name may stand for several structs, for different presets.
struct RuleInfo {
  std::string_view name;
  uint32_t presets;  // From PresetSet.
  Symmetry symmetry = Symmetry::kSymmetric;
  ScaleChoice scale_choice = ScaleChoice::kAny;

  constexpr bool Serves(Preset preset) const { return (presets & PresetSet(preset)) != 0; }
};

// The steps that most rules lack. Besides these, a rule has
//
//   static constexpr RuleInfo kInfo;
//   QUANTD_HD static GroupFit Fit(const Setting&, Range, float channel_scale);
struct RuleDefaults {
  // The scale of a tensor whose largest magnitude is `largest`.
  static std::optional<TensorScale> FitTensor(float /*largest*/, DType /*source_type*/) {
    return std::nullopt;
  }
  // The channel scale that one group needs. Its row takes the greatest.
  QUANTD_HD static float ChannelScaleFor(const Setting& /*setting*/, Range /*range*/) { return 0; }
};

}  // namespace quantd::rules
