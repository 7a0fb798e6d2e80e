// Short ways to exact results, for the kernels that quantize.

#pragma once

#include "formats/minifloat.h"

namespace quantd::cuda {

// Divides by a step in three instructions. With a correctly rounded reciprocal, one correction by
// the exact remainder gives the correctly rounded quotient, as long as nothing underflows.
struct Divider {
  static constexpr float kLeastStep = 0x1p-60F;

  float step;
  float reciprocal;

  // A step of 0 makes every quotient 0.
  __device__ static Divider By(float step) { return {step, step == 0 ? 0 : __frcp_rn(step)}; }

  // A quotient of zero is +0.
  __device__ float Divide(float value) const {
    const float guess = value * reciprocal;
    return fmaf(fmaf(-step, guess, value), reciprocal, guess);
  }
};

// The power of two that starts the binade of `magnitude`, or `least`.
__device__ inline float Binade(float magnitude, float least) {
  return fmaxf(BitsToFloat(FloatToBits(magnitude) & 0x7F800000), least);
}

// For a magnitude of at most kE4m3Max. Adding 2^20 times its binade rounds it to e4m3.
__device__ inline float NearestE4m3(float magnitude) {
  const float binade = Binade(magnitude, 0x1p-6F);
  return fmaf(binade, -0x1p20F, fmaf(binade, 0x1p20F, magnitude));
}

}  // namespace quantd::cuda
