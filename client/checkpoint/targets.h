// Patterns with which a config names layers, whatever a loader has made of their names.

#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/architecture.h"

namespace quantd::checkpoint {

// A regular expression for just this text.
std::string RegexOf(std::string_view text);

// For each of `groups`, targets of compressed-tensors that match its layers and none of the other
// groups', under their names in the checkpoint, in transformers and fused in servers. Each says no
// more of a name than it takes to tell them apart. A name that ends in "experts" stands for all
// layers below it, whose last names are among `expert_parts` or the usual ones.
std::vector<std::vector<std::string>> TargetsOf(std::span<const std::vector<std::string>> groups,
                                                const std::set<std::string>& expert_parts,
                                                const Architecture& architecture);

// A target for all layers below a tower.
std::string TowerTarget(std::string_view tower, const Architecture& architecture);

}  // namespace quantd::checkpoint
