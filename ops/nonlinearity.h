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
};

// For kGatedSilu, `y` is the gate; the others ignore `up`. A NaN stays one.
QUANTD_HD float Apply(Nonlinearity nonlinearity, float y, float up) {
  constexpr float kSqrtHalf = 0.70710678F;
  switch (nonlinearity) {
    case Nonlinearity::kRelu:
      return y <= 0 ? 0 : y;  // Never -0, so that it can be applied before or after rounding.
    case Nonlinearity::kGelu:
      return 0.5F * y * erfcf(-kSqrtHalf * y);  // 1 + erf would cancel for negative y.
    case Nonlinearity::kSilu:
      return y / (1 + expf(-y));
    case Nonlinearity::kGatedSilu:
      return y / (1 + expf(-y)) * up;
    default:
      return y;
  }
}

}  // namespace quantd
