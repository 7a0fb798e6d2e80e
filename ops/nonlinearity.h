// The functions between the layers of a chain, for host and GPU alike.

#pragma once

#include <cmath>
#include <cstdint>

#include "formats/host_device.h"

namespace quantd {

enum class Nonlinearity : uint8_t {
  kNone,
  kRelu,
  kGelu,       // y * Phi(y), with the exact distribution.
  kSilu,       // y * sigmoid(y)
  kGatedSilu,  // silu(gate) * up
  kGatedGelu,
  kGatedGeluTanh,  // With the approximation of GELU by tanh.
  kSquaredRelu,
  // gpt-oss's: g * sigmoid(kClampedSlope * g) * (u + 1), with the gate g at most kClampedLimit and
  // u within it.
  kClampedSwiglu,
};

inline constexpr float kClampedSlope = 1.702F;
inline constexpr float kClampedLimit = 7;

// Whether it takes the first half of its inputs as gates, and the second as up projections.
QUANTD_HD constexpr bool IsGated(Nonlinearity nonlinearity) {
  using enum Nonlinearity;
  return nonlinearity == kGatedSilu || nonlinearity == kGatedGelu ||
         nonlinearity == kGatedGeluTanh || nonlinearity == kClampedSwiglu;
}

// For a gated one, `y` is the gate; the others ignore `up`. A NaN stays one.
QUANTD_HD float Apply(Nonlinearity nonlinearity, float y, float up) {
  constexpr float kSqrtHalf = 0.70710678F;
  constexpr float kSqrtEightOverPi = 1.59576912F;
  const auto times_sigmoid = [](float value, float of) { return value / (1 + expf(-of)); };
  // 1 + erf would cancel for negative y.
  const auto gelu = [y] { return 0.5F * y * erfcf(-kSqrtHalf * y); };
  const auto capped = [](float value) { return value > kClampedLimit ? kClampedLimit : value; };
  switch (nonlinearity) {
    case Nonlinearity::kNone:
      break;
    case Nonlinearity::kRelu:
      return y <= 0 ? 0 : y;  // Never -0, so that it can be applied before or after rounding.
    case Nonlinearity::kGelu:
      return gelu();
    case Nonlinearity::kSilu:
      return times_sigmoid(y, y);
    case Nonlinearity::kGatedSilu:
      return times_sigmoid(y, y) * up;
    case Nonlinearity::kGatedGelu:
      return gelu() * up;
    case Nonlinearity::kGatedGeluTanh:
      return times_sigmoid(y, kSqrtEightOverPi * (y + 0.044715F * y * y * y)) * up;
    case Nonlinearity::kSquaredRelu:
      return y <= 0 ? 0 : y * y;
    case Nonlinearity::kClampedSwiglu:
      return times_sigmoid(capped(y), kClampedSlope * capped(y)) * (1 - capped(-capped(up)));
  }
  return y;
}

}  // namespace quantd
