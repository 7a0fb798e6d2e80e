// The table of presets, and the step from a scheme as a caller spells it to a Scheme.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/scheme.h"

namespace quantd {

struct PresetInfo {
  Preset preset;
  std::string_view name;
  std::vector<int> group_sizes;      // The default first.
  std::vector<Sparsity> sparsities;  // Besides kDense.
  bool may_be_asymmetric;
};

std::span<const PresetInfo> Presets();
const PresetInfo& InfoOf(Preset preset);
absl::StatusOr<Preset> ParsePreset(std::string_view name);

std::string_view Name(Preset preset);
std::string_view Name(CodeType type);
std::string_view Name(ActivationType type);
std::string_view Name(Sparsity sparsity);

// For messages and tables, such as "w4a16 g128 asymmetric 2:4".
std::string Describe(const Scheme& scheme);

// A scheme as a caller spells it. Empty and zero fields are left open.
struct SchemeSpec {
  std::string name;
  int64_t group_size = 0;
  std::optional<bool> symmetric;
  Sparsity sparsity = Sparsity::kDense;
  int block_size = 0;
  int64_t input_group_size = 0;
};

// The spelling that ResolveScheme turns back into `scheme`.
SchemeSpec SpecOf(const Scheme& scheme);

// Fills in defaults (symmetric, where that is open) and checks the result against an [n, k] matrix.
absl::StatusOr<Scheme> ResolveScheme(const SchemeSpec& spec, int64_t n, int64_t k);

}  // namespace quantd
