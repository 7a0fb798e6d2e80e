// NVFP4's producers agree on the codes. They differ in names, in whether the tensor scale
// multiplies or divides, and in whether the block scales are swizzled.

#pragma once

#include <string_view>
#include <vector>

#include "formats/layouts/codec.h"

namespace quantd::layouts {

struct Nvfp4Dialect {
  std::string_view codes;
  std::string_view scales;
  std::string_view tensor_scale;
  std::string_view input_scale;  // Empty if it has none.
  bool divides = false;
  bool swizzled = false;
  int scalar_rank = 1;
};

std::vector<Capacity> Nvfp4Capacities(const Nvfp4Dialect& dialect);
absl::Status PackNvfp4(const Nvfp4Dialect& dialect, const Quantized& m, TensorMap& out);
absl::StatusOr<Quantized> UnpackNvfp4(const Nvfp4Dialect& dialect, Source& in);

}  // namespace quantd::layouts
