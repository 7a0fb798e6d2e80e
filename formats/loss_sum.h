#pragma once

#include <algorithm>
#include <cmath>

#include "formats/loss.h"

namespace quantd {

// What a matrix lost, from the losses of two parts of it.
inline QuantizeLoss operator+(const QuantizeLoss& a, const QuantizeLoss& b) {
  const double source_norm = std::hypot(a.source_norm, b.source_norm);
  const double error_norm =
      std::hypot(a.relative_rms_error * a.source_norm, b.relative_rms_error * b.source_norm);
  return {.relative_rms_error = source_norm > 0 ? error_norm / source_norm : 0,
          .max_abs_error = std::max(a.max_abs_error, b.max_abs_error),
          .dropped_nonzeros = a.dropped_nonzeros + b.dropped_nonzeros,
          .source_norm = source_norm};
}

}  // namespace quantd
