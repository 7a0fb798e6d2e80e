// The step from a Quantize request to work that any device can do.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/loss.h"
#include "formats/presets.h"
#include "formats/quantized.h"
#include "formats/rules/rule.h"

namespace quantd {

// A request as the caller spelled it; quantd.v1.QuantizeRequest documents the fields.
struct QuantizeOptions {
  SchemeSpec scheme;
  std::string rule;
  std::string method;
  std::optional<DType> scale_dtype;
  std::optional<float> tensor_scale;
  std::optional<Tensor> g_idx;
  double prune_share = 0;
  std::optional<Tensor> hessian;
  bool act_order = false;
  double damping = 0;
  std::optional<float> input_absmax;
  bool positive_scales = false;
};

// The groups of an act-order matrix. All are int32.
struct ActOrder {
  Tensor g_idx;         // [k]
  Tensor members;       // [k]: the inputs, sorted by group.
  Tensor group_starts;  // [groups + 1]: where each group begins in `members`.
};

// All that is decided about one source before a device rounds it.
struct QuantizeSource {
  Tensor weights;
  // Of its magnitudes. Unknown as long as Survey has not been asked.
  std::optional<float> largest;
  int rule = 0;  // An index into rules::Table.
  rules::Setting setting;
  bool has_tensor_scale = false;
  std::optional<ActOrder> act_order;
  std::optional<Tensor> pruned_blocks;  // uint8 [n / block_size, k / block_size]; 1 drops a block.
  // Where rows share their scales: the largest magnitude under each, for every kFp8BlockSize rows.
  std::optional<Tensor> shared_largest;  // float32 [ceil(n / kFp8BlockSize), groups]
  bool searches = false;
  std::optional<TensorScale> input_scale;
};

// What the method gptq knows of the inputs.
struct Calibration {
  Tensor hessian;              // [k, k]: finite and symmetric, with no negative diagonal.
  std::vector<int32_t> order;  // The inputs, by falling diagonal.
  double damping = 0;
};

// A checked request. Its members are the devices' business.
struct QuantizeCall {
  std::vector<QuantizeSource> sources;
  std::optional<Calibration> calibration;
};

struct QuantizeResult {
  Quantized matrix;
  QuantizeLoss loss;
  // Empty, or how the method had to depart from the request. The same for all sources.
  std::string note;
};

// When the host reads the sources, to refuse those that are not finite or out of range.
enum class SurveyTime : uint8_t {
  kFirst,
  // Where nothing depends on it beforehand, only if the device's sums of squares leave a doubt.
  kInDoubt,
};

// Makes every check that needs no device.
absl::StatusOr<QuantizeCall> MakeQuantizeCall(std::vector<Tensor> sources,
                                              const QuantizeOptions& options,
                                              SurveyTime survey = SurveyTime::kFirst);

// For sources[index] of a call that has left it out: finds and checks its largest magnitude.
absl::Status Survey(QuantizeSource& source, size_t index);

// The type that Dequantize is to return: `asked`, or the matrix's default. Refuses a type that is
// no wide float, or that a weight would overflow.
absl::StatusOr<DType> ChooseDequantizedType(const Quantized& matrix, std::optional<DType> asked);

// The rounding rules of `preset`, the default first.
std::vector<std::string_view> RulesOf(Preset preset);

}  // namespace quantd
