#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/quantized.h"

namespace quantd::checkpoint {

// What a quantized matrix is, without its numbers.
struct Form {
  Scheme scheme;
  int64_t n = 0;
  int64_t k = 0;
  bool act_order = false;
  bool static_input = false;
  DType float_type = DType::kFloat32;
  DType weight_type = DType::kFloat32;
  bool in_bytes = false;  // Each integer code has a byte to itself, in a tensor named `weight`.
  bool has_float_inputs = false;  // Its scheme rounds activations, but loaders are told not to.

  // Whether compressed-tensors has its codes in `weight`, and not in `weight_packed`.
  bool names_codes_weight() const {
    return in_bytes || scheme.preset == Preset::kFp8 || scheme.preset == Preset::kW8a8;
  }
};
Form FormOf(const Quantized& matrix);
// Such as "w4a16 g128 act-order".
std::string Describe(const Form& form);

// A matrix of a single group counts as per channel, and has the same tensors either way. Among
// layers with groups of `usual_size`, a config declares it as one of them.
Form AsDeclared(Form form, int64_t usual_size, std::string_view layout);

// A layer of a checkpoint that is being written.
struct Layer {
  std::string name;
  std::optional<Form> form;  // None if it stays in floats.
  bool is_stacked = false;   // It is an expert's, and shares a tensor with the other experts'.
  bool was_stacked = false;  // It did so in the source.
};

}  // namespace quantd::checkpoint
