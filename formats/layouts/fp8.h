// FP8's producers agree on the codes, `weight`. They differ in the scales that they have, and in
// the names and ranks of those.

#pragma once

#include <string_view>

#include "formats/layouts/codec.h"

namespace quantd::layouts {

struct Fp8Dialect {
  std::string_view block_scales;  // The others are `weight_scale`.
  int scalar_rank = 0;
};

inline constexpr Fp8Dialect kVllmFp8 = {.block_scales = "weight_scale_inv"};

absl::Status PackFp8(const Fp8Dialect& dialect, const Quantized& m, TensorMap& out);
absl::StatusOr<Quantized> UnpackFp8(const Fp8Dialect& dialect, Source& in);

}  // namespace quantd::layouts
