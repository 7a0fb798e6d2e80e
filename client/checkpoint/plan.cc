#include "client/checkpoint/plan.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/checkpoint/names.h"
#include "client/checkpoint/selection.h"
#include "formats/layouts/capacity.h"
#include "formats/layouts/layout.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using layouts::Capacity;

constexpr std::string_view kPreferredLayout = "compressed_tensors";
constexpr std::string_view kWaysToData = "--calibrate DATA or --stats FILE";

absl::StatusOr<std::string_view> ChooseLayout(Preset preset, Sparsity sparsity,
                                              std::string_view asked) {
  std::vector<std::string_view> names = LayoutsOf(preset);
  std::erase_if(names, [&](auto name) { return CapacityOf(name, preset)->sparsity != sparsity; });
  const std::string scheme = absl::StrCat(Name(sparsity), " ", Name(preset));
  if (names.empty()) {
    return InvalidArgument("no layout holds ", scheme, "; choose another --sparsity or --scheme");
  }
  const auto found = std::ranges::find(names, asked.empty() ? kPreferredLayout : asked);
  if (found != names.end()) return *found;
  if (asked.empty()) return names.front();
  return InvalidArgument("--layout is ", Quoted(asked), ", which does not hold ", scheme,
                         "; use one of ", absl::StrJoin(names, ", "));
}

// A rule of another tool settles zero points and the type of the scales as that tool does.
bool UsesOwnRule(const client::QuantizeOptions& options) {
  return options.rule.empty() || options.rule == "quantd";
}

absl::Status SettleZeroPoints(std::string_view layout, const Capacity& capacity,
                              client::QuantizeOptions& options) {
  std::optional<bool>& symmetric = options.scheme.symmetric;
  // GPTQ's first version has zero points, but cannot hold one that is 0.
  if (symmetric == false && (!capacity.asymmetric || layout == "gptq")) {
    return InvalidArgument("--asymmetric is set, but the layout ", layout,
                           " cannot hold such zero points for ", options.scheme.name,
                           "; leave it out, or use w4a16 in gptq_v2, awq or compressed_tensors");
  }
  // AWQ stores them in any case, so they may as well lower the error.
  if (layout.starts_with("awq") && UsesOwnRule(options)) symmetric = symmetric.value_or(false);
  return absl::OkStatus();
}

std::optional<DType> ScaleType(std::string_view layout, const Capacity& capacity, DType source) {
  // These could hold any type, but their loaders read float16.
  if (IsOneOf(layout, "awq gptq gptq_v2")) return DType::kFloat16;
  const std::vector<DType>& types = capacity.scale_types;
  if (types.empty() || std::ranges::count(types, source) > 0) return std::nullopt;
  return types.front();
}

absl::Status SettleMethod(const Request& request, client::QuantizeOptions& options) {
  if (options.method.empty()) {
    options.method = !UsesOwnRule(options) ? "rtn" : request.calibrates ? "gptq" : "mse";
  }
  if (!IsOneOf(options.method, "rtn mse gptq")) {
    return InvalidArgument("--method is ", Quoted(options.method), "; use rtn, mse or gptq");
  }
  if (options.method == "gptq" && !request.has_data()) {
    return InvalidArgument("--method is gptq, which needs ", kWaysToData,
                           ". The default, mse, needs no data");
  }
  if (options.act_order && options.method != "gptq") {
    return InvalidArgument("--act-order is set, but --method is ", options.method, "; use gptq");
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> SettleStaticInputs(const Request& request, std::string_view layout,
                                        const Capacity& capacity) {
  const std::string_view scheme = Name(capacity.preset);
  if (request.static_inputs && !capacity.input_scale) {
    return InvalidArgument("--static-inputs is set, but ", scheme, " in ", layout,
                           " has no input scales; leave it out");
  }
  const bool is_nvfp4 = capacity.preset == Preset::kNvfp4;
  const bool needed = is_nvfp4 || (capacity.input_scale && layout == "modelopt");
  if (request.has_data()) return capacity.input_scale && (needed || request.static_inputs);
  if (!needed && !request.static_inputs) return false;
  return InvalidArgument(scheme, " in ", layout, " needs a static scale for each layer's inputs, ",
                         "and so ", kWaysToData, ". ",
                         is_nvfp4 ? "--scheme nvfp4a16 has the same weights, and needs no data"
                         : needed ? "--layout compressed_tensors needs no data"
                                  : "Without --static-inputs no data is needed");
}

void ChooseFp8Group(const std::vector<int>& sizes, int64_t asked, const Selection& selection,
                    Plan& plan) {
  const auto misfits = [](const Step& step) {
    return step.matrices[0].n % kFp8BlockSize != 0 || step.matrices[0].k % kFp8BlockSize != 0;
  };
  // `sizes` start with the finest that loaders take for any shape.
  plan.group_size = asked != 0 ? asked : sizes.front();
  if (asked == 0 && plan.group_size == kPerTensor && std::ranges::count(sizes, kFp8BlockSize) > 0 &&
      selection.KeepIfFew(misfits, "no whole number of blocks")) {
    plan.group_size = kFp8BlockSize;
  }
}

// Returns whether the matrices that the size does not divide are to be quantized per channel.
absl::StatusOr<bool> ChooseGroupSize(const Capacity& capacity, int64_t asked,
                                     const Selection& selection, Plan& plan) {
  const std::vector<int>& sizes =
      capacity.group_sizes.empty() ? InfoOf(capacity.preset).group_sizes : capacity.group_sizes;
  if (asked != 0 && std::ranges::count(sizes, asked) == 0) {
    return InvalidArgument("--group-size is ", asked, ", which ", Name(capacity.preset), " in ",
                           plan.layout, " does not have; use one of ", absl::StrJoin(sizes, ", "));
  }
  plan.group_size = asked != 0 ? asked : sizes.front();
  if (sizes.size() == 1) return false;
  if (capacity.preset == Preset::kFp8) {
    ChooseFp8Group(sizes, asked, selection, plan);
    return false;
  }
  const auto misfits = [](int64_t size) {
    return [size](const Step& step) { return step.matrices[0].k % size != 0; };
  };
  if (asked != 0) {
    const Step* misfit = selection.Find(misfits(asked));
    if (capacity.short_group || misfit == nullptr) return false;
    return InvalidArgument("--group-size is ", asked,
                           ", which does not divide K = ", misfit->matrices[0].k, " of ",
                           Quoted(misfit->tensor), ", and ", plan.layout,
                           " has no short last group; leave it out to have one chosen");
  }
  // Sizes descend, and end with per channel.
  const auto fits_none = misfits(sizes[sizes.size() - 2]);
  const Step* odd = nullptr;
  if (!selection.KeepIfFew(fits_none, "no group size divides its K"))
    odd = selection.Find(fits_none);
  if (odd != nullptr && capacity.short_group) return false;
  plan.group_size = *std::ranges::find_if(sizes, [&](int size) {
    return selection.Find([&](const Step& s) { return misfits(size)(s) && !fits_none(s); }) ==
           nullptr;
  });
  if (odd == nullptr) return false;
  const bool mixes = plan.layout == kPreferredLayout;
  plan.notes.push_back(absl::StrCat(
      "no group size divides K = ", odd->matrices[0].k, " of ", Quoted(odd->tensor), ", so ",
      mixes ? "such layers have" : "all have", " scales per channel, which loses more"));
  if (!mixes) plan.group_size = kPerChannel;
  return mixes;
}

// Why a matrix of this shape cannot take the scheme in the layout; empty if it can.
absl::StatusOr<std::string> ShapeMisfit(const Shape& shape, const SchemeSpec& scheme,
                                        std::string_view layout, const Capacity& capacity) {
  const absl::Status resolved = ResolveScheme(scheme, shape[0], shape[1]).status();
  if (!resolved.ok()) {
    // A failure that even an ideal shape gets is not caused by this shape.
    constexpr int64_t kEasyExtent = 1024;
    ABSL_RETURN_IF_ERROR(ResolveScheme(scheme, kEasyExtent, kEasyExtent).status());
    return std::string(resolved.message());
  }
  const absl::Status fits = layouts::CheckMultiples(capacity, shape[0], shape[1]);
  return fits.ok() ? "" : absl::StrCat(layout, " cannot hold it: ", fits.message());
}

void NoteUnknown(const Architecture& architecture, Plan& plan) {
  if (architecture.is_known()) return;
  plan.notes.push_back(absl::StrCat(
      architecture.model_type().empty()
          ? "no config.json names the model's family"
          : absl::StrCat("the model_type ", Quoted(architecture.model_type()), " is not known"),
      ", so each 2-D *.weight was assumed to be a linear layer of [outputs, inputs], unless it "
      "is named like an embedding, a norm, a router or an output head"));
}

absl::Status KeepMisfits(const Capacity& capacity, SchemeSpec scheme,
                         const Architecture& architecture, Plan& plan) {
  scheme.group_size = 0;
  for (Step& step : plan.steps) {
    if (step.stays()) continue;
    if (StacksExperts(plan.layout, architecture) && !step.stack) {
      step.reason_to_keep = "mxfp4 holds only the experts of this architecture";
      continue;
    }
    const Shape shape = {step.matrices[0].n, step.matrices[0].k};
    ABSL_ASSIGN_OR_RETURN(step.reason_to_keep, ShapeMisfit(shape, scheme, plan.layout, capacity));
  }
  return absl::OkStatus();
}

// Gives each step its options and its form.
absl::Status SettleSteps(const client::QuantizeOptions& options, const Capacity& capacity,
                         bool mixes_groups, Plan& plan) {
  // Loaders read all experts by one scheme.
  const auto is_odd = [&](const Step& step) {
    return mixes_groups && !step.stays() && step.matrices[0].k % plan.group_size != 0;
  };
  const bool has_odd_experts =
      std::ranges::any_of(plan.steps, [&](const Step& s) { return is_odd(s) && HoldsExperts(s); });
  for (Step& step : plan.steps) {
    if (step.stays()) continue;
    const Matrix& matrix = step.matrices.front();
    step.options = options;
    step.options.scheme.group_size =
        is_odd(step) || (has_odd_experts && HoldsExperts(step)) ? kPerChannel : plan.group_size;
    if (!options.scale_dtype && UsesOwnRule(options)) {
      step.options.scale_dtype = ScaleType(plan.layout, capacity, matrix.dtype);
    }
    ABSL_ASSIGN_OR_RETURN(const Scheme scheme,
                          ResolveScheme(step.options.scheme, matrix.n, matrix.k));
    step.form = {scheme, matrix.n, matrix.k, options.act_order, plan.static_inputs};
    step.form = AsDeclared(step.form, plan.group_size, plan.layout);
  }
  return absl::OkStatus();
}

// All loaders take FP8 weights with float activations, and transformers finds their `weight`.
absl::Status WidenToFp8(Step& step) {
  step.options.scheme = {.name = std::string(Name(Preset::kFp8)), .group_size = kPerChannel};
  step.options.scale_dtype.reset();
  step.options.act_order = false;
  const Matrix& matrix = step.matrices.front();
  ABSL_ASSIGN_OR_RETURN(const Scheme scheme,
                        ResolveScheme(step.options.scheme, matrix.n, matrix.k));
  step.form = {.scheme = scheme, .n = matrix.n, .k = matrix.k, .has_float_inputs = true};
  return absl::OkStatus();
}

// transformers loads some layers only if their codes are in a tensor named `weight`. Integer codes
// can be there with a byte each, but the servers reject that. FP8 is as large, and suits them too.
absl::Status UnpackForTransformers(const Architecture& architecture, const Request& request,
                                   const Selection& selection, Plan& plan) {
  const auto is_cut = [&](const Step& step) {
    return architecture.Is(Trait::kCut, step.matrices[0].layer);
  };
  const auto needs_name = [&](const Step& step) {
    return is_cut(step) || architecture.Is(Trait::kInitialized, step.matrices[0].layer);
  };
  const Step* first = selection.Find(needs_name);
  if (first == nullptr || plan.layout != kPreferredLayout ||
      request.loader.value_or(Loader::kTransformers) != Loader::kTransformers) {
    return absl::OkStatus();
  }
  const Form asked = first->form;
  const bool has_nibbles = CodeBits(asked.scheme.preset) == 4;
  const bool is_minority = selection.AreAMinority(needs_name);
  // FP8 for most of a model is far from what was asked, so it only averts a refusal.
  const bool takes_fp8 = has_nibbles && UsesOwnRule(request.options) &&
                         (is_minority || selection.Find(is_cut) != nullptr);
  const bool is_served =
      !request.loader && (architecture.Has("vllm") || architecture.Has("sglang"));
  // If they are a minority, they can also stay in floats, which vLLM and SGLang accept.
  const bool takes_bytes = IsWeightOnlyInteger(asked.scheme.preset) && asked.scheme.symmetric &&
                           !asked.act_order && !(is_served && (takes_fp8 || is_minority));
  if (!takes_bytes && !takes_fp8) return absl::OkStatus();
  for (Step& step : plan.steps) {
    if (step.stays() || !needs_name(step)) continue;
    step.form.in_bytes = takes_bytes;
    if (!takes_bytes) {
      ABSL_RETURN_IF_ERROR(WidenToFp8(step));
    }
  }
  if (!has_nibbles) return absl::OkStatus();
  plan.notes.push_back(absl::StrCat(
      "transformers cannot load layers such as ", Quoted(first->matrices[0].layer), " packed, so ",
      takes_bytes ? "each of their codes takes a byte" : "they have FP8 weights",
      "; --for any other loader packs them in 4 bits"));
  return absl::OkStatus();
}

// Gives the steps of a plan, which has its layout, the scheme of the request.
absl::Status SettleScheme(const Architecture& architecture, const Request& request, Plan& plan) {
  client::QuantizeOptions options = request.options;
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(options.scheme.name));
  const Capacity& capacity = *CapacityOf(plan.layout, preset);
  if (preset == Preset::kMxfp4afp8 && StacksExperts(plan.layout, architecture)) {
    return InvalidArgument("--layout is mxfp4, whose config for this architecture cannot say that ",
                           "inputs are rounded; use ", kPreferredLayout, ", or --scheme mxfp4");
  }
  ABSL_RETURN_IF_ERROR(SettleZeroPoints(plan.layout, capacity, options));
  if (options.act_order && !capacity.act_order) {
    return InvalidArgument("--act-order is set, but ", Name(preset), " in ", plan.layout,
                           " has none; leave it out, or use w4a16 in gptq");
  }
  ABSL_ASSIGN_OR_RETURN(plan.static_inputs, SettleStaticInputs(request, plan.layout, capacity));
  const Selection selection(architecture, request, plan);
  ABSL_RETURN_IF_ERROR(KeepMisfits(capacity, options.scheme, architecture, plan));
  ABSL_ASSIGN_OR_RETURN(const bool mixes_groups,
                        ChooseGroupSize(capacity, options.scheme.group_size, selection, plan));
  ABSL_RETURN_IF_ERROR(SettleSteps(options, capacity, mixes_groups, plan));
  return UnpackForTransformers(architecture, request, selection, plan);
}

// Layers that get another scheme get its defaults too.
absl::StatusOr<Request> Overridden(Request request, const Override& one, std::string_view layout) {
  const std::string& scheme = one.scheme;
  request.options.scheme.group_size = one.group_size;
  if (one.adds_zero_points) request.options.scheme.symmetric = false;
  if (scheme == request.options.scheme.name) return request;
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(scheme));
  if (layout != kPreferredLayout) {
    return InvalidArgument("--override is set, but a config of the layout ", layout,
                           " has one scheme for all layers; use --layout ", kPreferredLayout);
  }
  if (std::ranges::count(LayoutsOf(preset), layout) == 0) {
    return InvalidArgument(layout, " does not hold ", scheme, "; choose another scheme");
  }
  request.options.scheme = {.name = scheme, .group_size = one.group_size};
  request.options.scale_dtype.reset();
  request.options.act_order = false;
  request.static_inputs &= CapacityOf(layout, preset)->input_scale;
  return request;
}

absl::Status SettleSchemes(const Architecture& architecture, Request request, Plan& plan) {
  ABSL_ASSIGN_OR_RETURN(auto taken, Selection(architecture, request, plan).TakeOverridden());
  std::vector<Plan> parts;
  for (auto& [one, steps] : taken) {
    const std::string flag = absl::StrCat("--override with ", Quoted(one.scheme), ": ");
    const absl::StatusOr<Request> own = Overridden(request, one, plan.layout);
    ABSL_RETURN_IF_ERROR(Prefixed(flag, own.status()));
    parts.push_back({.layout = plan.layout, .steps = std::move(steps)});
    ABSL_RETURN_IF_ERROR(Prefixed(flag, SettleScheme(architecture, *own, parts.back())));
  }
  if (std::ranges::any_of(parts, &Plan::static_inputs)) {
    ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(request.options.scheme.name));
    request.static_inputs &= CapacityOf(plan.layout, preset)->input_scale;
  }
  ABSL_RETURN_IF_ERROR(SettleScheme(architecture, request, plan));
  for (Plan& part : parts) {
    std::ranges::move(part.steps, std::back_inserter(plan.steps));
    std::ranges::move(part.notes, std::back_inserter(plan.notes));
    plan.static_inputs |= part.static_inputs;
  }
  if (!parts.empty()) std::ranges::stable_sort(plan.steps, NaturalLess, &Step::tensor);
  return absl::OkStatus();
}

absl::Status CheckDataIsUsed(const Request& request, Plan& plan) {
  if (request.scales_cache && plan.layout != kPreferredLayout) {
    return InvalidArgument("--kv-cache is set, but the layout is ", plan.layout,
                           "; its scales are ", "written only with --layout ", kPreferredLayout);
  }
  if (plan.static_inputs || request.scales_cache || request.options.method == "gptq") {
    return absl::OkStatus();
  }
  if (request.has_statistics) {
    plan.notes.emplace_back("--stats was not used: it serves --method gptq and static inputs");
  }
  if (!request.calibrates) return absl::OkStatus();
  return InvalidArgument("--calibrate is set, but the method ", request.options.method,
                         " uses no data; leave it out, or use --method gptq");
}

// No scale can be guessed for inputs that nobody has seen.
void KeepUnreached(const Request& request, Plan& plan) {
  if (!request.is_reached) return;
  for (Step& step : plan.steps) {
    if (!step.stays() && step.form.static_input &&
        !std::ranges::all_of(step.matrices, request.is_reached)) {
      step.reason_to_keep = "calibration did not reach it, so its inputs have no scale";
    }
  }
}

void ScaleOutliersByToken(const Request& request, Plan& plan) {
  if (!request.has_outliers) return;
  std::vector<std::string> tensors;
  for (Step& step : plan.steps) {
    if (!step.stays() && CanScaleByToken(step.form, step.matrices[0]) &&
        request.has_outliers(step.matrices[0])) {
      step.form.static_input = false;
      tensors.push_back(step.tensor);
    }
  }
  if (tensors.empty()) return;
  plan.notes.push_back(absl::StrCat("a few tokens dwarf the other inputs of layers such as ",
                                    Quoted(tensors.front()), ", so those (", tensors.size(),
                                    " in all) have a scale for each token, not a static one"));
}

}  // namespace

bool CanScaleByToken(const Form& form, const Matrix& matrix) {
  return form.static_input && form.scheme.preset == Preset::kW8a8 &&
         ExpertsOf(matrix.layer).empty();
}

absl::StatusOr<Plan> MakePlan(const SafetensorsEntries& entries, const Architecture& architecture,
                              const Request& asked) {
  Request request = asked;
  client::QuantizeOptions& options = request.options;
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(options.scheme.name));
  const bool has_own_layout =
      request.layout.empty() && preset == Preset::kMxfp4 && StacksExperts("mxfp4", architecture);
  ABSL_ASSIGN_OR_RETURN(
      const std::string_view layout,
      ChooseLayout(preset, options.scheme.sparsity, has_own_layout ? "mxfp4" : request.layout));
  ABSL_RETURN_IF_ERROR(SettleMethod(request, options));
  Plan plan{.layout = std::string(layout)};
  NoteUnknown(architecture, plan);
  const Selection selection(architecture, request, plan);
  ABSL_RETURN_IF_ERROR(selection.Start(entries));
  ABSL_RETURN_IF_ERROR(SettleSchemes(architecture, request, plan));
  ABSL_RETURN_IF_ERROR(CheckDataIsUsed(request, plan));
  KeepUnreached(request, plan);
  ScaleOutliersByToken(request, plan);
  selection.SuitLoaders();
  ABSL_RETURN_IF_ERROR(selection.CheckShare(entries));
  if (layout == "awq") {
    plan.notes.emplace_back("this is AWQ's format, without AWQ's search for channel scales");
  }
  if (request.scales_cache) {
    plan.notes.emplace_back(
        "SGLang reads the cache's scales only in some architectures, such as Llama and Qwen3");
  }
  if (options.scheme.sparsity == Sparsity::kTwoOfFour || options.prune_share > 0) {
    plan.notes.emplace_back("pruning by magnitude ruins a model that was not trained for it");
  }
  return plan;
}

}  // namespace quantd::checkpoint
