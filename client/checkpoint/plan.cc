#include "client/checkpoint/plan.h"

#include <fnmatch.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "formats/layouts/capacity.h"
#include "formats/layouts/layout.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using layouts::Capacity;

constexpr std::string_view kPreferredLayout = "compressed_tensors";
constexpr std::string_view kHowToGather = "`python -m quantd.calibrate MODEL TEXT FILE` writes it";

bool IsOneOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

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
  return IsOneOf(options.rule, {"", "quantd"});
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
  if (IsOneOf(layout, {"awq", "gptq", "gptq_v2"})) return DType::kFloat16;
  const std::vector<DType>& types = capacity.scale_types;
  if (types.empty() || std::ranges::count(types, source) > 0) return std::nullopt;
  return types.front();
}

absl::Status SettleMethod(const Request& request, client::QuantizeOptions& options) {
  if (options.method.empty()) options.method = UsesOwnRule(options) ? "mse" : "rtn";
  if (!IsOneOf(options.method, {"rtn", "mse", "gptq"})) {
    return InvalidArgument("--method is ", Quoted(options.method), "; use rtn, mse or gptq");
  }
  if (options.method == "gptq" && !request.has_statistics) {
    return InvalidArgument("--method is gptq, which needs --stats FILE; ", kHowToGather,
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
  if (request.has_statistics) return capacity.input_scale && (needed || request.static_inputs);
  if (!needed && !request.static_inputs) return false;
  return InvalidArgument(scheme, " in ", layout, " needs a static scale for each layer's inputs, ",
                         "and so --stats FILE; ", kHowToGather, ". ",
                         is_nvfp4 ? "--scheme nvfp4a16 has the same weights, and needs no data"
                         : needed ? "--layout compressed_tensors needs no data"
                                  : "Without --static-inputs no data is needed");
}

// `sizes` start with the finest that loaders take for any shape.
int64_t ChooseFp8Group(const std::vector<int>& sizes, int64_t asked,
                       const std::vector<Matrix>& matrices, Plan& plan) {
  const auto misfit = std::ranges::find_if(matrices, [](const Matrix& matrix) {
    return matrix.n % kFp8BlockSize != 0 || matrix.k % kFp8BlockSize != 0;
  });
  if (asked == kFp8BlockSize && misfit != matrices.end()) {
    plan.notes.push_back(absl::StrCat(Quoted(misfit->layer), " is no whole number of blocks, ",
                                      "which some loaders refuse or misread"));
  }
  if (asked != 0) return asked;
  const bool blocks_fit = misfit == matrices.end() && std::ranges::count(sizes, kFp8BlockSize) > 0;
  return sizes.front() == kPerTensor && blocks_fit ? kFp8BlockSize : sizes.front();
}

absl::StatusOr<int64_t> ChooseGroupSize(const Capacity& capacity, int64_t asked,
                                        const std::vector<Matrix>& matrices, Plan& plan) {
  const std::vector<int>& sizes =
      capacity.group_sizes.empty() ? InfoOf(capacity.preset).group_sizes : capacity.group_sizes;
  if (asked != 0 && std::ranges::count(sizes, asked) == 0) {
    return InvalidArgument("--group-size is ", asked, ", which ", Name(capacity.preset), " in ",
                           plan.layout, " does not have; use one of ", absl::StrJoin(sizes, ", "));
  }
  if (sizes.size() == 1) return sizes.front();
  if (capacity.preset == Preset::kFp8) return ChooseFp8Group(sizes, asked, matrices, plan);
  const auto first_misfit = [&](int64_t size) {
    return std::ranges::find_if(matrices, [&](const Matrix& m) { return m.k % size != 0; });
  };
  if (asked != 0) {
    const auto misfit = first_misfit(asked);
    if (capacity.short_group || misfit == matrices.end()) return asked;
    return InvalidArgument("--group-size is ", asked, ", which does not divide K = ", misfit->k,
                           " of ", Quoted(misfit->tensor), ", and ", plan.layout,
                           " has no short last group; leave it out to have one chosen");
  }
  // Sizes descend, and end with per channel.
  for (const int size : sizes) {
    if (size != kPerChannel && first_misfit(size) == matrices.end()) return size;
  }
  if (capacity.short_group) return sizes.front();
  const auto misfit = first_misfit(sizes[sizes.size() - 2]);
  plan.notes.push_back(absl::StrCat("no group size divides K = ", misfit->k, " of ",
                                    Quoted(misfit->tensor),
                                    ", so scales are per channel, which loses more"));
  return kPerChannel;
}

// Why a matrix of this shape cannot take the scheme in the layout; empty if it can.
absl::StatusOr<std::string> ShapeMisfit(const Shape& shape, const SchemeSpec& scheme,
                                        std::string_view layout, const Capacity& capacity) {
  const absl::Status resolved = ResolveScheme(scheme, shape[0], shape[1]).status();
  if (!resolved.ok()) {
    // What fails for the friendliest of shapes too is no fault of this one.
    constexpr int64_t kEasyExtent = 1024;
    ABSL_RETURN_IF_ERROR(ResolveScheme(scheme, kEasyExtent, kEasyExtent).status());
    return std::string(resolved.message());
  }
  const absl::Status fits = layouts::CheckMultiples(capacity, shape[0], shape[1]);
  return fits.ok() ? "" : absl::StrCat(layout, " cannot hold it: ", fits.message());
}

absl::Status CheckPatterns(std::string_view flag, const std::vector<std::string>& patterns,
                           const SafetensorsEntries& entries) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::none_of(entries, [&](const auto& e) { return Matches(pattern, e.first); })) {
      return InvalidArgument(
          flag, " is ", Quoted(pattern), ", which matches no tensor; use a ",
          "shell pattern for a part of a name, as `quantctl inspect` lists them");
    }
  }
  return absl::OkStatus();
}

// ReasonToKeep, with the user's patterns.
std::string ReasonAsAsked(const std::string& name, const Matrices& found, const Request& request) {
  const auto matches = [&](const std::string& pattern) { return Matches(pattern, name); };
  const auto names_it = [&](const std::string& pattern) {
    const std::string_view own_name = SplitName(SplitName(name).first).second;
    return matches(pattern) && absl::StripSuffix(pattern, ".weight").ends_with(own_name);
  };
  std::string reason = ReasonToKeep(name, found);
  if (found.matrices.empty()) return reason;
  if (!reason.empty() && std::ranges::none_of(request.include, names_it)) return reason;
  if (std::ranges::any_of(request.exclude, matches)) return "--exclude";
  return request.include.empty() || std::ranges::any_of(request.include, matches)
             ? ""
             : "not in --include";
}

void NoteFamily(const Architecture& architecture, Plan& plan) {
  const std::string_view family = FamilyName(architecture);
  if (family == "GPT-2") {
    plan.notes.emplace_back(
        "GPT-2 stores its matrices as [inputs, outputs], and they were transposed. transformers "
        "loads no quantized layer of that kind; dequantize turns them back");
  } else if (family.empty()) {
    plan.notes.push_back(absl::StrCat(
        architecture.model_type.empty()
            ? "no config.json names the model's family"
            : absl::StrCat("the model_type ", Quoted(architecture.model_type), " is not known"),
        ", so each 2-D *.weight was assumed to be a linear layer of [outputs, inputs], unless it "
        "is named like an embedding, a norm, a router or an output head"));
  }
}

// Loaders refuse a fused layer whose parts differ. `steps` still have one tensor each.
void NoteHalfFused(Plan& plan) {
  std::map<std::string, const Step*> firsts;
  for (const Step& step : plan.steps) {
    const auto [layer, part] = SplitName(step.tensor);
    std::string key = part == "weight" ? FusionKey(layer) : "";
    if (part.ends_with("_proj")) key = layer;  // Fused experts.
    if (key.empty()) continue;
    const Step& first = *firsts.emplace(key, &step).first->second;
    if (first.matrices.empty() == step.matrices.empty()) continue;
    plan.notes.push_back(absl::StrCat("only one of ", Quoted(first.tensor), " and ",
                                      Quoted(step.tensor), " is quantized, but vLLM fuses them, ",
                                      "and then refuses the model"));
    return;
  }
}

// Gives each matrix a step of its own, but for those that are to share a tensor scale.
std::vector<Step> Regroup(const std::vector<Step>& by_tensor, bool fuses) {
  std::vector<Step> steps;
  std::map<std::pair<std::string, int64_t>, size_t> fused;
  for (const Step& step : by_tensor) {
    if (step.matrices.empty()) steps.push_back(step);
    for (const Matrix& matrix : step.matrices) {
      const std::string key = fuses ? FusionKey(matrix.layer) : "";
      const size_t index = key.empty()
                               ? steps.size()
                               : fused.try_emplace({key, matrix.k}, steps.size()).first->second;
      if (index == steps.size()) steps.push_back({.tensor = step.tensor});
      steps[index].matrices.push_back(matrix);
    }
  }
  return steps;
}

// One step for each tensor.
absl::Status ChooseMatrices(const SafetensorsEntries& entries, const Architecture& architecture,
                            const Request& request, const Capacity& capacity, SchemeSpec scheme,
                            Plan& plan) {
  ABSL_RETURN_IF_ERROR(CheckPatterns("--include", request.include, entries));
  ABSL_RETURN_IF_ERROR(CheckPatterns("--exclude", request.exclude, entries));
  scheme.group_size = 0;
  std::string misfit = request.include.empty() && request.exclude.empty()
                           ? "it has no 2-D float *.weight of a linear layer"
                           : "--include and --exclude leave no linear layer";
  for (const auto& [name, entry] : entries) {
    Matrices found = ListMatrices(entries, name, architecture);
    Step& step = plan.steps.emplace_back(name, ReasonAsAsked(name, found, request));
    if (!step.reason_to_keep.empty()) continue;
    const Shape shape = {found.matrices[0].n, found.matrices[0].k};
    ABSL_ASSIGN_OR_RETURN(step.reason_to_keep, ShapeMisfit(shape, scheme, plan.layout, capacity));
    if (step.reason_to_keep.empty()) {
      step.matrices = std::move(found.matrices);
    } else {
      misfit = absl::StrCat(Quoted(name), ": ", step.reason_to_keep);
    }
  }
  std::ranges::stable_sort(plan.steps, NaturalLess, &Step::tensor);
  if (std::ranges::all_of(plan.steps, [](const Step& step) { return step.matrices.empty(); })) {
    return InvalidArgument("nothing in the input can be quantized: ", misfit);
  }
  return absl::OkStatus();
}

}  // namespace

std::string ReasonToKeep(std::string_view name, const Matrices& found) {
  const auto [layer, part] = SplitName(name);
  if (part != "weight" && found.matrices.empty()) return found.why_none;
  const std::string_view role = RoleOf(layer);
  return role.empty() ? found.why_none : std::string(role);
}

bool Matches(std::string_view pattern, std::string_view name) {
  return fnmatch(absl::StrCat("*.", pattern, ".*").c_str(), absl::StrCat(".", name, ".").c_str(),
                 0) == 0;
}

absl::StatusOr<Plan> MakePlan(const SafetensorsEntries& entries, const Architecture& architecture,
                              const Request& request) {
  client::QuantizeOptions options = request.options;
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(options.scheme.name));
  ABSL_ASSIGN_OR_RETURN(const std::string_view layout,
                        ChooseLayout(preset, options.scheme.sparsity, request.layout));
  const Capacity& capacity = *CapacityOf(layout, preset);
  ABSL_RETURN_IF_ERROR(SettleZeroPoints(layout, capacity, options));
  ABSL_RETURN_IF_ERROR(SettleMethod(request, options));
  if (options.act_order && !capacity.act_order) {
    return InvalidArgument("--act-order is set, but ", Name(preset), " in ", layout,
                           " has none; leave it out, or use w4a16 in gptq");
  }

  Plan plan{.layout = std::string(layout)};
  ABSL_ASSIGN_OR_RETURN(plan.static_inputs, SettleStaticInputs(request, layout, capacity));
  if (request.has_statistics && !plan.static_inputs && options.method != "gptq") {
    plan.notes.emplace_back("--stats was not used: it serves --method gptq and static inputs");
  }
  NoteFamily(architecture, plan);
  ABSL_RETURN_IF_ERROR(
      ChooseMatrices(entries, architecture, request, capacity, options.scheme, plan));
  NoteHalfFused(plan);

  std::vector<Matrix> matrices;
  for (const Step& step : plan.steps) {
    if (!step.matrices.empty()) matrices.push_back(step.matrices.front());
  }
  ABSL_ASSIGN_OR_RETURN(plan.group_size,
                        ChooseGroupSize(capacity, options.scheme.group_size, matrices, plan));
  options.scheme.group_size = plan.group_size;
  plan.steps = Regroup(plan.steps, IsNvfp4(preset) || plan.group_size == kPerTensor);
  for (Step& step : plan.steps) {
    if (step.matrices.empty()) continue;
    step.options = options;
    if (options.scale_dtype || !UsesOwnRule(options)) continue;
    step.options.scale_dtype = ScaleType(layout, capacity, step.matrices.front().dtype);
  }
  if (layout == "awq") {
    plan.notes.emplace_back("this is AWQ's format, without AWQ's search for channel scales");
  }
  if (options.scheme.sparsity == Sparsity::kTwoOfFour || options.prune_share > 0) {
    plan.notes.emplace_back("pruning by magnitude ruins a model that was not trained for it");
  }
  return plan;
}

}  // namespace quantd::checkpoint
