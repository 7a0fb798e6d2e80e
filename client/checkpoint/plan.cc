#include "client/checkpoint/plan.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/layouts/capacity.h"
#include "formats/layouts/layout.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using layouts::Capacity;

constexpr std::string_view kPreferredLayout = "compressed_tensors";

bool IsOneOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

// The layers that lose too much when quantized, or that loaders expect in floats.
std::string_view SpecialRole(std::string_view prefix) {
  const std::string layer = absl::AsciiStrToLower(absl::StripSuffix(prefix, "."));
  std::vector<std::string_view> path = absl::StrSplit(layer, '.');
  while (path.size() > 1 && std::ranges::all_of(path.back(), absl::ascii_isdigit)) path.pop_back();
  const std::string_view last = path.back();
  if (absl::StrContains(layer, "lm_head") || layer.ends_with("predictions.decoder") ||
      IsOneOf(layer, {"output", "head"}) || IsOneOf(last, {"embed_out", "classifier", "score"})) {
    return "output head";
  }
  if (absl::StrContains(last, "embed") || last.ends_with("_emb") ||
      IsOneOf(last, {"emb", "wte", "wpe", "shared", "relative_attention_bias"})) {
    return "embedding";
  }
  if (absl::StrContains(last, "norm") || last.starts_with("ln_")) return "norm";
  if (absl::StrContains(layer, "router") || IsOneOf(last, {"gate", "shared_expert_gate"})) {
    return "router";
  }
  return "";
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

// `inputs` holds K of each matrix, by name.
absl::StatusOr<int64_t> ChooseGroupSize(const Capacity& capacity, int64_t asked,
                                        const std::vector<std::pair<std::string, int64_t>>& inputs,
                                        Plan& plan) {
  const std::vector<int>& sizes =
      capacity.group_sizes.empty() ? InfoOf(capacity.preset).group_sizes : capacity.group_sizes;
  if (asked != 0 && std::ranges::count(sizes, asked) == 0) {
    return InvalidArgument("--group-size is ", asked, ", which ", Name(capacity.preset), " in ",
                           plan.layout, " does not have; use one of ", absl::StrJoin(sizes, ", "));
  }
  if (sizes.size() == 1) return sizes.front();
  const auto first_misfit = [&](int64_t size) {
    return std::ranges::find_if(inputs, [&](const auto& k) { return k.second % size != 0; });
  };
  if (asked != 0) {
    const auto misfit = first_misfit(asked);
    if (capacity.short_group || misfit == inputs.end()) return asked;
    return InvalidArgument("--group-size is ", asked,
                           ", which does not divide K = ", misfit->second, " of ",
                           Quoted(misfit->first), ", and ", plan.layout,
                           " has no short last group; leave it out to have one chosen");
  }
  // Sizes descend, and end with per channel.
  for (const int size : sizes) {
    if (size != kPerChannel && first_misfit(size) == inputs.end()) return size;
  }
  if (capacity.short_group) return sizes.front();
  const auto misfit = first_misfit(sizes[sizes.size() - 2]);
  plan.notes.push_back(absl::StrCat("no group size divides K = ", misfit->second, " of ",
                                    Quoted(misfit->first),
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

}  // namespace

std::string_view LayerPrefix(std::string_view weight_name) {
  return absl::StripSuffix(weight_name, "weight");
}

std::string ReasonToKeep(std::string_view name, const SafetensorsEntry& entry) {
  if (name != "weight" && !name.ends_with(".weight")) {
    return name.ends_with(".bias") ? "bias" : "not named *.weight";
  }
  if (const std::string_view role = SpecialRole(LayerPrefix(name)); !role.empty()) {
    return std::string(role);
  }
  if (entry.shape.size() != 2) return "not a matrix";
  if (!entry.dtype() || !IsWideFloat(*entry.dtype())) return "not F16, BF16 or F32";
  return entry.size_bytes == 0 ? "empty" : "";
}

absl::StatusOr<Plan> MakePlan(const SafetensorsEntries& entries,
                              const client::QuantizeOptions& asked, std::string_view layout) {
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(asked.scheme.name));
  ABSL_ASSIGN_OR_RETURN(layout, ChooseLayout(preset, asked.scheme.sparsity, layout));
  const Capacity& capacity = *CapacityOf(layout, preset);
  client::QuantizeOptions options = asked;
  ABSL_RETURN_IF_ERROR(SettleZeroPoints(layout, capacity, options));

  Plan plan{.layout = std::string(layout)};
  std::vector<std::pair<std::string, int64_t>> inputs;
  std::string misfit = "it has no 2-D float *.weight of a linear layer";
  SchemeSpec any_group_size = options.scheme;
  any_group_size.group_size = 0;
  for (const auto& [name, entry] : entries) {
    std::string& reason = plan.steps.emplace_back(name, ReasonToKeep(name, entry)).reason_to_keep;
    if (!reason.empty()) continue;
    ABSL_ASSIGN_OR_RETURN(reason, ShapeMisfit(entry.shape, any_group_size, layout, capacity));
    if (reason.empty()) {
      inputs.emplace_back(name, entry.shape[1]);
    } else {
      misfit = absl::StrCat(Quoted(name), ": ", reason);
    }
  }
  if (inputs.empty()) return InvalidArgument("nothing in the file can be quantized: ", misfit);

  ABSL_ASSIGN_OR_RETURN(options.scheme.group_size,
                        ChooseGroupSize(capacity, asked.scheme.group_size, inputs, plan));
  for (Step& step : plan.steps) {
    if (!step.reason_to_keep.empty()) continue;
    step.options = options;
    if (options.scale_dtype || !UsesOwnRule(options)) continue;
    step.options.scale_dtype = ScaleType(layout, capacity, *entries.at(step.name).dtype());
  }
  if (options.scheme.sparsity == Sparsity::kTwoOfFour || options.prune_share > 0) {
    plan.notes.emplace_back("pruning by magnitude ruins a model that was not trained for it");
  }
  std::ranges::stable_sort(plan.steps, [](const Step& a, const Step& b) {
    return strverscmp(a.name.c_str(), b.name.c_str()) < 0;
  });
  return plan;
}

}  // namespace quantd::checkpoint
