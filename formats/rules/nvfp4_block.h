// ModelOpt's NVFP4 rounding, which serves both weights and activations.

#pragma once

#include <cstdint>

#include "formats/minifloat.h"

namespace quantd {

// The largest code times the largest block scale.
inline constexpr float kNvfp4Max = kE2m1Max * kE4m3Max;

// The tensor scale, as a multiplier, for a tensor whose largest magnitude is `largest`.
QUANTD_HD float ModelOptTensorScale(float largest) {
  const float scale = largest / kNvfp4Max;
  return scale == 0 ? 1 : scale;
}

// The quantizer of one block of 16.
class ModelOptBlock {
 public:
  QUANTD_HD ModelOptBlock(float largest, float tensor_scale) {
    constexpr float kSmallestE4m3 = 1.0F / 512;
    const float wanted = largest / (kE2m1Max * tensor_scale);
    scale_bits_ = EncodeE4m3(Clamp(wanted == 0 ? 1 : wanted, kSmallestE4m3, kE4m3Max));
    step_ = DecodeE4m3(scale_bits_) * tensor_scale;
  }

  QUANTD_HD uint8_t scale_bits() const { return scale_bits_; }
  QUANTD_HD uint8_t Code(float value) const { return step_ == 0 ? 0 : EncodeE2m1(value / step_); }
  // The code times the block scale.
  QUANTD_HD float Operand(float value) const {
    return DecodeE2m1(Code(value)) * DecodeE4m3(scale_bits_);
  }

 private:
  uint8_t scale_bits_;
  float step_;
};

}  // namespace quantd
