#include "client/checkpoint/selection.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/names.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// Of the weights that could be quantized, so much may stay for the sake of finer scales for the
// rest, and so much for the sake of a loader.
constexpr double kFew = 0.05;
constexpr double kMostForALoader = 0.5;

constexpr std::string_view kExcluded = "--exclude";
constexpr std::string_view kNotIncluded = "not in --include";

int64_t WeightCount(const Step& step) {
  return step.matrices[0].n * step.matrices[0].k * std::ssize(step.matrices);
}

// A stack of experts also goes by the name of their module.
bool IsMatchedBy(const std::string& pattern, const Step& step) {
  return Matches(pattern, step.tensor) || (step.stack && Matches(pattern, step.stack->experts));
}

}  // namespace

bool HoldsExperts(const Step& step) {
  return !step.matrices.empty() && !ExpertsOf(step.matrices[0].layer).empty();
}

bool Selection::IsAskedForByName(const Step& step) const {
  const std::string_view own_name = SplitName(SplitName(step.tensor).first).second;
  return std::ranges::any_of(request_.include, [&](const std::string& pattern) {
    return IsMatchedBy(pattern, step) && absl::StripSuffix(pattern, ".weight").ends_with(own_name);
  });
}

std::string Selection::ReasonAsAsked(const Step& step, std::string reason) const {
  const auto matches = [&](const std::string& pattern) { return IsMatchedBy(pattern, step); };
  if (step.matrices.empty() || (!reason.empty() && !IsAskedForByName(step))) return reason;
  if (std::ranges::any_of(request_.exclude, matches)) return std::string(kExcluded);
  if (request_.include.empty() || std::ranges::any_of(request_.include, matches)) return "";
  return std::string(kNotIncluded);
}

absl::Status Selection::CheckPatterns(std::string_view flag,
                                      const std::vector<std::string>& patterns) const {
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const Step& step) { return IsMatchedBy(pattern, step); };
    if (std::ranges::any_of(plan_.steps, matches)) continue;
    const auto is_head = [&](const std::string& head) {
      return Matches(pattern, head + ".weight");
    };
    if (!is_head("lm_head") && std::ranges::none_of(architecture_.ImpliedHeads(), is_head)) {
      return InvalidArgument(
          flag, " is ", Quoted(pattern), ", which matches no tensor; use a ",
          "shell pattern for a part of a name, as `quantctl inspect` lists them");
    }
    if (flag == kExcluded) continue;
    return InvalidArgument(flag, " is ", Quoted(pattern), ", but the head is tied to the ",
                           "embedding, and has no tensor to quantize; leave it out");
  }
  return absl::OkStatus();
}

absl::Status Selection::Start(const SafetensorsEntries& entries) const {
  for (const auto& [name, entry] : entries) {
    Matrices found = ListMatrices(entries, name, architecture_);
    std::string reason = ReasonToKeep(name, found, architecture_);
    Step& step = plan_.steps.emplace_back(name, "", std::move(found.matrices), found.stack);
    step.reason_to_keep = ReasonAsAsked(step, std::move(reason));
  }
  std::ranges::stable_sort(plan_.steps, NaturalLess, &Step::tensor);
  ABSL_RETURN_IF_ERROR(CheckPatterns("--include", request_.include));
  return CheckPatterns(kExcluded, request_.exclude);
}

std::string Selection::PartnersKey(const Step& step) const {
  return architecture_.PartnersKey(step.matrices[0].layer);
}

absl::StatusOr<Selection::StepsByScheme> Selection::TakeOverridden() const {
  const auto key_of = [&](const Step& step) {
    const std::string key = PartnersKey(step);
    return key.empty() ? step.tensor : key;
  };
  std::map<std::string, const Override*> overrides;
  for (const Step& step : plan_.steps) {
    const auto found = request_.choices.find(step.tensor);
    if (found != request_.choices.end()) overrides[key_of(step)] = &found->second;
  }
  for (const Override& one : request_.overrides) {
    if (Find([&](const Step& step) { return IsMatchedBy(one.pattern, step); }) == nullptr) {
      return InvalidArgument("--override has the pattern ", Quoted(one.pattern),
                             ", which matches no layer that is quantized; --dry-run lists them, ",
                             "and --include adds others");
    }
    for (const Step& step : plan_.steps) {
      if (!step.stays() && IsMatchedBy(one.pattern, step)) overrides[key_of(step)] = &one;
    }
  }
  StepsByScheme taken;
  std::vector<Step> others;
  std::vector<std::string> partners;
  for (Step& step : plan_.steps) {
    const auto found = step.stays() ? overrides.end() : overrides.find(key_of(step));
    const Override* one = found == overrides.end() ? nullptr : found->second;
    if (one == nullptr || (one->scheme == request_.options.scheme.name && one->group_size == 0)) {
      others.push_back(std::move(step));
      continue;
    }
    if (!one->pattern.empty() && !IsMatchedBy(one->pattern, step)) partners.push_back(step.tensor);
    taken[{"", one->scheme, one->group_size, one->adds_zero_points}].push_back(std::move(step));
  }
  plan_.steps = std::move(others);
  if (!partners.empty()) {
    plan_.notes.push_back(absl::StrCat("--override also holds for the layers that loaders fuse ",
                                       "with those it matches, such as ", Quoted(partners[0])));
  }
  return taken;
}

const Step* Selection::Find(Test test) const {
  const auto found =
      std::ranges::find_if(plan_.steps, [&](const Step& s) { return !s.stays() && test(s); });
  return found == plan_.steps.end() ? nullptr : &*found;
}

// Experts are the bulk of a real model, so they never count as few.
bool Selection::AreAtMost(double share, Test test) const {
  int64_t all = 0;
  int64_t passing = 0;
  for (const Step& step : plan_.steps) {
    if (step.stays()) continue;
    all += WeightCount(step);
    if (!test(step)) continue;
    if (HoldsExperts(step) || IsAskedForByName(step)) return false;
    passing += WeightCount(step);
  }
  return static_cast<double>(passing) <= share * static_cast<double>(all);
}

bool Selection::AreAMinority(Test test) const { return AreAtMost(kMostForALoader, test); }

bool Selection::KeepIfAtMost(double share, Test test, std::string_view reason) const {
  if (!AreAtMost(share, test)) return false;
  for (Step& step : plan_.steps) {
    if (!step.stays() && test(step)) step.reason_to_keep = reason;
  }
  return true;
}

bool Selection::KeepIfFew(Test test, std::string_view reason) const {
  return KeepIfAtMost(kFew, test, reason);
}

// No loader takes some of a block's experts in floats. Servers take no other fused layer in part
// either, but they say so, and there the user's patterns hold to the letter.
void Selection::KeepPartners() const {
  const bool is_served = request_.loader != Loader::kTransformers;
  std::map<std::string, std::string> staying;
  for (const Step& step : plan_.steps) {
    if (!step.stays() || step.matrices.empty()) continue;
    const bool is_asked = step.reason_to_keep == kExcluded || step.reason_to_keep == kNotIncluded;
    if (HoldsExperts(step) || (is_served && !is_asked))
      staying.emplace(PartnersKey(step), step.tensor);
  }
  staying.erase("");
  for (Step& step : plan_.steps) {
    if (step.stays() || staying.empty()) continue;
    if (const auto found = staying.find(PartnersKey(step)); found != staying.end()) {
      step.reason_to_keep = "loaders fuse it with " + found->second;
    }
  }
}

void Selection::Suit(Loader loader) const {
  Offer offer{&architecture_, plan_.layout, request_.loader};
  std::vector<const Step*> steps;
  for (const Step& step : plan_.steps) {
    if (step.stays()) continue;
    const bool is_stacked = step.stack && StacksExperts(plan_.layout, architecture_);
    offer.layers.push_back({step.matrices[0].layer, step.form, is_stacked});
    steps.push_back(&step);
  }
  std::map<const Step*, std::string_view> troubled;
  const auto is_troubled = [&](const Step& step) { return troubled.contains(&step); };
  const std::vector<Trouble> troubles = FindTroubles(offer, loader);
  // If the loader cannot load it, try at least to make it fail with an error instead of misreading
  // it.
  for (const Outcome least : {Outcome::kRejects, Outcome::kMisreads}) {
    for (const Trouble& trouble : troubles) {
      if (trouble.outcome >= least) troubled[steps[trouble.layer]] = trouble.why;
    }
    if (KeepIfAtMost(kMostForALoader, is_troubled, "for " + Title(loader))) break;
    troubled.clear();
  }
  if (troubled.empty()) return;
  plan_.notes.push_back(absl::StrCat(
      Quoted(troubled.begin()->first->tensor),
      troubled.size() > 1 ? absl::StrCat(" and ", troubled.size() - 1, " more stay") : " stays",
      " in floats for ", Title(loader), ", since ", troubled.begin()->second,
      request_.loader ? "" : "; --for names the one loader to write for"));
}

void Selection::SuitLoaders() const {
  if (request_.loader == Loader::kQuantd || architecture_.model_type().empty()) return;
  KeepPartners();
  for (const Loader loader : kOtherLoaders) {
    if (request_.loader.value_or(loader) == loader) Suit(loader);
  }
  KeepPartners();
}

// Embeddings, heads and towers stay by design, however large they are.
absl::Status Selection::CheckShare(const SafetensorsEntries& entries) const {
  const bool has_patterns = !request_.include.empty() || !request_.exclude.empty();
  int64_t quantized_bytes = 0;
  int64_t left_bytes = 0;
  const Step* largest = nullptr;
  for (const Step& step : plan_.steps) {
    const SafetensorsEntry& entry = entries.at(step.tensor);
    if (!step.stays()) {
      quantized_bytes += entry.size_bytes;
      continue;
    }
    const Role role = architecture_.RoleOf(absl::StripSuffix(step.tensor, ".weight"));
    if (entry.shape.size() < 2 || (role != Role::kLinear && role != Role::kOther) ||
        !entry.dtype() || !IsWideFloat(*entry.dtype()) || step.reason_to_keep == "bias") {
      continue;
    }
    left_bytes += entry.size_bytes;
    if (largest == nullptr || entry.size_bytes > entries.at(largest->tensor).size_bytes) {
      largest = &step;
    }
  }
  const std::string example =
      largest == nullptr ? "it has no 2-D float *.weight of a linear layer"
                         : absl::StrCat(Quoted(largest->tensor), ": ", largest->reason_to_keep);
  if (quantized_bytes == 0) {
    return InvalidArgument("nothing in the input can be quantized: ", example,
                           has_patterns ? "; change --include and --exclude" : "");
  }
  if (has_patterns || left_bytes <= quantized_bytes || !request_.is_whole_model) {
    return absl::OkStatus();
  }
  const double share = 100.0 * left_bytes / (left_bytes + quantized_bytes);
  return absl::FailedPreconditionError(absl::StrFormat(
      "%.0f%% of the bytes of the model's layers would stay as they are, such as %s. To accept "
      "that, name them with --exclude",
      share, example));
}

}  // namespace quantd::checkpoint
