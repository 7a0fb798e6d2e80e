#pragma once

#include <cstdint>

namespace quantd {

// What quantizing one matrix lost.
struct QuantizeLoss {
  double relative_rms_error = 0;
  double max_abs_error = 0;
  int64_t dropped_nonzeros = 0;
  double source_norm = 0;  // Frobenius. It weighs the losses of parts against each other.
};

}  // namespace quantd
