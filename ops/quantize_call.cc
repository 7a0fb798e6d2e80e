#include "ops/quantize_call.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "formats/rules/activations.h"
#include "formats/rules/clipping.h"
#include "formats/rules/rules.h"
#include "formats/status.h"
#include "ops/quantize_survey.h"

namespace quantd {
namespace {

using rules::RuleInfo;
using rules::Table;

constexpr double kDefaultDamping = 0.01;

absl::StatusOr<int> FindRule(Preset preset, std::string_view name) {
  for (size_t rule = 0; rule < Table::kInfos.size(); ++rule) {
    const RuleInfo& info = Table::kInfos[rule];
    if (info.Serves(preset) && (name.empty() || info.name == name)) return static_cast<int>(rule);
  }
  return InvalidArgument("rule is ", Quoted(name), ", which ", Name(preset),
                         " does not have; use one of ", absl::StrJoin(RulesOf(preset), ", "));
}

bool ByOwnRule(const QuantizeOptions& options) {
  return options.rule.empty() || options.rule == rules::kOwnName;
}

bool RoundsToNearest(const QuantizeOptions& options) {
  return options.method.empty() || options.method == "rtn";
}

absl::Status CheckMethod(Preset preset, const QuantizeOptions& options) {
  const bool gptq = options.method == "gptq";
  if (!RoundsToNearest(options) && !gptq && options.method != "mse") {
    return InvalidArgument("method is ", Quoted(options.method), "; use rtn, mse or gptq");
  }
  if (!RoundsToNearest(options) && !ByOwnRule(options)) {
    return InvalidArgument("method is ", options.method, ", but the rule ", options.rule,
                           " reproduces a tool's rounding to nearest; leave out one of the two");
  }
  if (!gptq) {
    if (!options.hessian && !options.act_order && options.damping == 0) return absl::OkStatus();
    const char* other = options.act_order ? "act_order" : "damping";
    return InvalidArgument(options.hessian ? "hessian" : other,
                           " is set, but only the method gptq has it; leave it out, or use gptq");
  }
  if (!options.hessian) {
    return InvalidArgument(
        "hessian is missing, but the method gptq needs it; give X^T X of the layer's inputs, or "
        "use mse, which needs no data");
  }
  if (std::isnan(options.damping) || options.damping < 0 || options.damping > 1) {
    return InvalidArgument("damping is ", options.damping, "; use up to 1, or 0 for ",
                           kDefaultDamping);
  }
  if (!options.act_order) return absl::OkStatus();
  if (!IsWeightOnlyInteger(preset) || options.scheme.sparsity != Sparsity::kDense) {
    return InvalidArgument("act_order is set, but this ", Name(preset),
                           " has no g_idx; leave it out, or use dense w4a16 or w8a16");
  }
  if (!options.g_idx) return absl::OkStatus();
  return InvalidArgument("act_order is set, which makes a g_idx; leave out either it or g_idx");
}

// The static scale under which a Gemm's inputs reach `largest`.
absl::StatusOr<TensorScale> MakeInputScale(Preset preset, float largest) {
  const ActivationType type = ActivationTypeOf(preset);
  if (type == ActivationType::kFloat) {
    return InvalidArgument("input_absmax is set, but ", Name(preset),
                           " does not quantize activations; leave it out");
  }
  if (!IsFinite(largest) || largest < 0) {
    return InvalidArgument("input_absmax is ", largest, "; use a finite number from 0");
  }
  return TensorScale{fmaxf(RowQuantizer({type, DType::kFloat32}, largest).scale(), FLT_MIN)};
}

absl::Status CheckOptions(Preset preset, const QuantizeOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckMethod(preset, options));
  if (std::isnan(options.prune_share) || options.prune_share < 0 || options.prune_share > 1) {
    return InvalidArgument("prune_share is ", options.prune_share, "; use 0 to 1");
  }
  if (options.prune_share > 0 && options.scheme.sparsity != Sparsity::kBlock) {
    return InvalidArgument("prune_share is ", options.prune_share,
                           " without block sparsity; leave it out, or ask for block sparsity");
  }
  if (!options.tensor_scale) return absl::OkStatus();
  if (!IsNvfp4(preset) && !(preset == Preset::kW4afp8 && ByOwnRule(options))) {
    return InvalidArgument(
        "tensor_scale is ", *options.tensor_scale, ", but ", Name(preset),
        " takes none; leave it out, or use nvfp4, nvfp4a16, or w4afp8 with the rule quantd");
  }
  // Its reciprocal must be finite too.
  if (!IsFinite(*options.tensor_scale) || *options.tensor_scale < FLT_MIN) {
    return InvalidArgument("tensor_scale is ", *options.tensor_scale,
                           "; use a finite number of at least 1.2e-38");
  }
  return absl::OkStatus();
}

// The caller's scheme with the rule's choice of `symmetric`.
absl::StatusOr<SchemeSpec> SchemeUnder(const RuleInfo& rule, SchemeSpec spec) {
  const bool by_default = rule.symmetry != rules::Symmetry::kAsymmetric;
  spec.symmetric = spec.symmetric.value_or(by_default);
  if (spec.symmetric != by_default && rule.symmetry != rules::Symmetry::kEither) {
    return InvalidArgument("scheme.symmetric is ", by_default ? "false" : "true", ", but the rule ",
                           rule.name, by_default ? " makes no" : " always makes",
                           " zero points for ", spec.name, "; leave it out");
  }
  if (!by_default && spec.sparsity != Sparsity::kDense) {
    return InvalidArgument("scheme.sparsity is ", Name(spec.sparsity), ", but the rule ", rule.name,
                           " makes zero points, which sparse matrices lack; use another rule");
  }
  return spec;
}

// The types that scales may have, the default first.
std::vector<DType> ScaleTypes(Preset preset, const RuleInfo& rule, DType source) {
  using enum DType;
  if (IsNvfp4(preset)) return {kE4m3};
  if (IsMxfp4(preset)) return {kUInt8};
  if (preset == Preset::kW16a16) {
    return source == kBFloat16 ? std::vector{kBFloat16, kFloat16}
                               : std::vector{kFloat16, kBFloat16};
  }
  if (preset == Preset::kW4a8 || preset == Preset::kW4afp8 ||
      rule.scale_choice == rules::ScaleChoice::kFloat16) {
    return {kFloat16};
  }
  if (rule.scale_choice == rules::ScaleChoice::kSourceType) return {source};
  if (rule.scale_choice == rules::ScaleChoice::kFloat32) return {kFloat32};
  std::vector types = {kFloat16, kBFloat16, kFloat32};
  std::swap(types.front(), *std::ranges::find(types, source));
  return types;
}

absl::StatusOr<DType> ChooseScaleType(Preset preset, const RuleInfo& rule, DType source,
                                      std::optional<DType> asked) {
  const std::vector<DType> types = ScaleTypes(preset, rule, source);
  if (!asked || std::ranges::count(types, *asked) > 0) return asked.value_or(types.front());
  const auto append_name = [](std::string* text, DType type) { *text += Name(type); };
  return InvalidArgument("scale_dtype is ", Name(*asked), ", which ", Name(preset),
                         " under the rule ", rule.name, " does not have for a ", Name(source),
                         " source; use ", absl::StrJoin(types, " or ", append_name));
}

// All that follows from the source's type and shape. `field` is such as "sources[0]".
absl::StatusOr<QuantizeSource> MakeSource(Tensor weights, const std::string& field, int rule,
                                          const SchemeSpec& spec, const QuantizeOptions& options) {
  if (!IsWideFloat(weights.dtype()) || weights.rank() != 2) {
    return InvalidArgument(field, " is ", weights.Describe(),
                           "; use a matrix [N, K] of float16, bfloat16 or float32");
  }
  const absl::StatusOr<Scheme> scheme = ResolveScheme(spec, weights.dim(0), weights.dim(1));
  if (!scheme.ok()) {
    return Prefixed(scheme.status().message().starts_with("shape") ? field + "." : "",
                    scheme.status());
  }
  QuantizeSource source{.rule = rule,
                        .setting = {.scheme = *scheme, .source_type = weights.dtype()}};
  ABSL_ASSIGN_OR_RETURN(
      source.setting.scale_type,
      ChooseScaleType(scheme->preset, Table::kInfos[rule], weights.dtype(), options.scale_dtype));
  source.setting.positive_scales = options.positive_scales;
  source.searches = !RoundsToNearest(options) && rules::HasSearch(scheme->preset);
  if (options.g_idx) {
    ABSL_ASSIGN_OR_RETURN(source.act_order, MakeActOrder(*options.g_idx, *scheme, weights.dim(1)));
  }
  if (options.input_absmax) {
    ABSL_ASSIGN_OR_RETURN(source.input_scale,
                          MakeInputScale(scheme->preset, *options.input_absmax));
  }
  source.weights = std::move(weights);
  return source;
}

// Such as "[5, 77] is nan", for the first element that `matches`. There must be one.
std::string FirstElement(const Tensor& source, absl::FunctionRef<bool(float)> matches) {
  int64_t i = 0;
  while (i + 1 < source.size() && !matches(source.FloatAt(i))) ++i;
  return absl::StrCat("[", i / source.dim(1), ", ", i % source.dim(1), "] is ", source.FloatAt(i));
}

// Refuses a source that would overflow or underflow the type that its weights decode to. MXFP4 and
// schemes with a tensor scale have float32's range, and other tools' rules do what those tools do.
absl::Status CheckRange(const QuantizeSource& source, const std::string& field, float largest) {
  const Preset preset = source.setting.scheme.preset;
  const DType type = source.setting.scale_type;
  const bool own_rule = Table::kInfos[source.rule].name == rules::kOwnName;
  if (source.has_tensor_scale || IsMxfp4(preset) || (!own_rule && preset != Preset::kW16a16)) {
    return absl::OkStatus();
  }
  const char* remedy = "; use a scale_dtype with a wider range, or rescale the matrix";
  if (preset == Preset::kW4a8) remedy = "; rescale the matrix, or use w4a16 or w8a8";
  if (!IsFinite(RoundTo(type, largest))) {
    const auto overflows = [&](float weight) { return !IsFinite(RoundTo(type, weight)); };
    return InvalidArgument(field, FirstElement(source.weights, overflows), ", which overflows the ",
                           Name(type), " that ", Name(preset), " decodes to", remedy);
  }
  // Below this, even the finest step of float16 leaves most codes unused.
  const bool integer = preset != Preset::kW16a16 && preset != Preset::kFp8;
  const int codes = integer ? 1 << (CodeBits(preset) - 1) : 1;
  if (type == DType::kFloat16 && source.weights.dtype() != type && largest > 0 &&
      largest < static_cast<float>(codes) * DecodeFloat16(1)) {
    return InvalidArgument(field, " has no magnitude above ", largest, ", which underflows the ",
                           Name(type), " that ", Name(preset), " decodes to", remedy);
  }
  return absl::OkStatus();
}

// `largest` holds the largest magnitude of each source.
absl::Status ShareTensorScale(QuantizeCall& call, const std::vector<float>& largest,
                              std::optional<float> given) {
  const size_t index = std::ranges::max_element(largest) - largest.begin();
  const QuantizeSource& widest = call.sources[index];
  std::optional<TensorScale> scale =
      Table::FitTensor(widest.rule, largest[index], widest.weights.dtype());
  if (!scale) return absl::OkStatus();
  // Only a GEMM would saturate such weights, and Dequantize would not show it.
  if (given && widest.setting.scheme.preset == Preset::kW4afp8 && *given < 0.999F * scale->value) {
    return InvalidArgument("tensor_scale is ", *given,
                           ", but w4afp8 reaches only 448 times that, and sources hold ",
                           largest[index], "; use at least ", scale->value);
  }
  scale->value = given.value_or(scale->value);
  if (!IsFinite(scale->value)) {
    return InvalidArgument("sources have no magnitude above ", largest[index],
                           ", so the tensor scale of the rule ", Table::kInfos[widest.rule].name,
                           " overflows float32; give a tensor_scale, or use the rule quantd");
  }
  for (QuantizeSource& source : call.sources) {
    source.has_tensor_scale = true;
    source.setting.tensor_scale = *scale;
  }
  return absl::OkStatus();
}

std::string FieldOf(size_t source) { return absl::StrCat("sources[", source, "]"); }

absl::StatusOr<float> FiniteLargest(const Tensor& weights, size_t index) {
  if (const float largest = LargestMagnitude(weights); IsFinite(largest)) return largest;
  const auto not_finite = [](float weight) { return !IsFinite(weight); };
  return InvalidArgument(FieldOf(index), FirstElement(weights, not_finite),
                         "; weights must be finite");
}

// Whether its rows can be rounded with no knowledge of the whole.
bool NeedsNoSurvey(const QuantizeSource& source, const QuantizeOptions& options) {
  return !Table::FitTensor(source.rule, 1, source.weights.dtype()) &&
         ScaleRowShift(source.setting.scheme) == 0 && options.prune_share == 0 && !options.hessian;
}

// For fp8 whose scales span rows. `largest` is that of all sources.
absl::Status ShareScales(QuantizeSource& source, float largest) {
  const Scheme& scheme = source.setting.scheme;
  if (ScaleRowShift(scheme) == 0) return absl::OkStatus();
  if (scheme.grouped()) {
    ABSL_ASSIGN_OR_RETURN(source.shared_largest, LargestOfBlocks(source.weights));
    return absl::OkStatus();
  }
  const int64_t bands = CeilDiv(source.weights.dim(0), kFp8BlockSize);
  ABSL_ASSIGN_OR_RETURN(Tensor repeated, Tensor::Zeros(DType::kFloat32, {bands, 1}));
  std::fill_n(repeated.mutable_data<float>(), bands, largest);
  source.shared_largest = std::move(repeated);
  return absl::OkStatus();
}

absl::Status Calibrate(QuantizeCall& call, const Tensor& hessian, const QuantizeOptions& options) {
  const int64_t k = call.sources.front().weights.dim(1);
  for (size_t i = 0; i < call.sources.size(); ++i) {
    const Shape& shape = call.sources[i].weights.shape();
    if (shape[1] == k) continue;
    return InvalidArgument(FieldOf(i), ".shape is ", ShapeText(shape),
                           ", but the sources share one hessian; give them all K = ", k);
  }
  const double damping = options.damping == 0 ? kDefaultDamping : options.damping;
  ABSL_ASSIGN_OR_RETURN(Calibration calibration, MakeCalibration(hessian, k, damping));
  if (options.act_order) {
    const Scheme& scheme = call.sources.front().setting.scheme;
    ABSL_ASSIGN_OR_RETURN(Tensor g_idx, Tensor::Zeros(DType::kInt32, {k}));
    for (int64_t i = 0; i < k; ++i) {
      g_idx.mutable_data<int32_t>()[calibration.order[i]] =
          static_cast<int32_t>(GroupOf({.scheme = scheme}, i));
    }
    ABSL_ASSIGN_OR_RETURN(const std::optional<ActOrder> order, MakeActOrder(g_idx, scheme, k));
    for (QuantizeSource& source : call.sources) source.act_order = order;
  }
  call.calibration = std::move(calibration);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<QuantizeCall> MakeQuantizeCall(std::vector<Tensor> sources,
                                              const QuantizeOptions& options, SurveyTime survey) {
  if (sources.empty()) return InvalidArgument("sources is empty; give at least one matrix");
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(options.scheme.name));
  ABSL_ASSIGN_OR_RETURN(const int rule, FindRule(preset, options.rule));
  ABSL_RETURN_IF_ERROR(CheckOptions(preset, options));
  ABSL_ASSIGN_OR_RETURN(const SchemeSpec spec, SchemeUnder(Table::kInfos[rule], options.scheme));

  QuantizeCall call;
  for (size_t i = 0; i < sources.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(QuantizeSource source,
                          MakeSource(std::move(sources[i]), FieldOf(i), rule, spec, options));
    call.sources.push_back(std::move(source));
  }
  const auto can_wait = [&](const QuantizeSource& one) { return NeedsNoSurvey(one, options); };
  if (survey == SurveyTime::kInDoubt && std::ranges::all_of(call.sources, can_wait)) return call;

  std::vector<float> largest(call.sources.size());
  for (size_t i = 0; i < call.sources.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(largest[i], FiniteLargest(call.sources[i].weights, i));
    call.sources[i].largest = largest[i];
  }
  ABSL_RETURN_IF_ERROR(ShareTensorScale(call, largest, options.tensor_scale));
  for (size_t i = 0; i < call.sources.size(); ++i) {
    QuantizeSource& source = call.sources[i];
    ABSL_RETURN_IF_ERROR(CheckRange(source, FieldOf(i), largest[i]));
    ABSL_RETURN_IF_ERROR(ShareScales(source, std::ranges::max(largest)));
    if (options.prune_share == 0) continue;
    ABSL_ASSIGN_OR_RETURN(
        source.pruned_blocks,
        ChooseBlocksToPrune(source.weights, source.setting.scheme.block_size, options.prune_share));
  }
  if (options.hessian) {
    ABSL_RETURN_IF_ERROR(Calibrate(call, *options.hessian, options));
  }
  return call;
}

absl::Status Survey(QuantizeSource& source, size_t index) {
  ABSL_ASSIGN_OR_RETURN(const float largest, FiniteLargest(source.weights, index));
  source.largest = largest;
  return CheckRange(source, FieldOf(index), largest);
}

std::vector<std::string_view> RulesOf(Preset preset) {
  std::vector<std::string_view> names;
  for (const RuleInfo& info : Table::kInfos) {
    if (info.Serves(preset)) names.push_back(info.name);
  }
  return names;
}

}  // namespace quantd
