#include "client/checkpoint/form.h"

#include "absl/strings/str_cat.h"
#include "formats/presets.h"

namespace quantd::checkpoint {

Form FormOf(const Quantized& matrix) {
  // A tensor scale takes w4afp8 beyond float16. A form stands for layers with and without one.
  const bool is_wide = matrix.scheme.preset == Preset::kW4afp8;
  return {.scheme = matrix.scheme,
          .n = matrix.n,
          .k = matrix.k,
          .act_order = matrix.g_idx.has_value(),
          .static_input = matrix.input_scale.has_value(),
          .float_type = matrix.float_type(),
          .weight_type = is_wide ? DType::kFloat32 : matrix.weight_type()};
}

std::string Describe(const Form& form) {
  const bool says_static = form.static_input && form.scheme.preset != Preset::kNvfp4;
  return absl::StrCat(quantd::Describe(form.scheme), form.act_order ? " act-order" : "",
                      says_static ? " static" : "", form.in_bytes ? " in bytes" : "",
                      form.has_float_inputs ? " weights only" : "");
}

Form AsDeclared(Form form, int64_t usual_size, std::string_view layout) {
  const bool is_one_group =
      form.k == usual_size || (form.k < usual_size && layout.starts_with("gptq"));
  if (form.scheme.group_size == kPerChannel && form.scheme.preset != Preset::kFp8 && is_one_group) {
    form.scheme.group_size = static_cast<int>(usual_size);
  }
  return form;
}

}  // namespace quantd::checkpoint
