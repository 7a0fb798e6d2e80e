// Which tensors of a model are quantized, and which stay.

#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/checkpoint/plan.h"

namespace quantd::checkpoint {

bool HoldsExperts(const Step& step);

// Changes the steps of a plan. Its arguments must outlive it.
class Selection {
 public:
  using Test = absl::FunctionRef<bool(const Step&)>;

  Selection(const Architecture& architecture, const Request& request, Plan& plan)
      : architecture_(architecture), request_(request), plan_(plan) {}

  // Makes a step for each tensor, by its role and the user's patterns.
  absl::Status Start(const SafetensorsEntries& entries) const;

  // Takes the steps that have an override out of the plan, with all that loaders fuse them with.
  // Returns them by that override, less its pattern.
  using StepsByScheme = std::map<Override, std::vector<Step>>;
  absl::StatusOr<StepsByScheme> TakeOverridden() const;

  // Of the steps that are quantized so far, the first that passes; or null.
  const Step* Find(Test test) const;
  // Whether those that pass are few enough to be treated otherwise than asked, for a loader's sake.
  bool AreAMinority(Test test) const;
  // Keeps those that pass if they are a small share of all. Returns whether none is left.
  bool KeepIfFew(Test test, std::string_view reason) const;

  // Keeps the layers that stand between a loader and the rest. The steps must have their forms.
  void SuitLoaders() const;

  // Fails if nothing is quantized, or little although the user's patterns did not ask for that.
  absl::Status CheckShare(const SafetensorsEntries& entries) const;

 private:
  bool IsAskedForByName(const Step& step) const;
  std::string ReasonAsAsked(const Step& step, std::string reason) const;
  absl::Status CheckPatterns(std::string_view flag, const std::vector<std::string>& patterns) const;
  bool AreAtMost(double share, Test test) const;
  bool KeepIfAtMost(double share, Test test, std::string_view reason) const;
  // The same for the steps that loaders fuse; empty for one that stands alone.
  std::string PartnersKey(const Step& step) const;
  void KeepPartners() const;
  void Suit(Loader loader) const;

  const Architecture& architecture_;
  const Request& request_;
  Plan& plan_;
};

}  // namespace quantd::checkpoint
