#include "client/checkpoint/targets.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/checkpoint/names.h"

namespace quantd::checkpoint {
namespace {

using Parts = std::span<const std::string_view>;

constexpr std::string_view kAnyModules = R"((.*\.)?)";
constexpr std::string_view kAnyNumber = R"(\d+)";

std::string WrappersRegex(const Architecture& architecture) {
  return absl::StrCat("((", absl::StrJoin(architecture.wrappers(), "|"), R"()\.)*)");
}

// Each part with its dot, and with `before` ahead of it.
std::string PathRegex(Parts parts, std::string_view before = "") {
  std::string regex;
  for (const std::string_view part : parts) absl::StrAppend(&regex, before, RegexOf(part), R"(\.)");
  return regex;
}

std::string AnyOf(const std::vector<std::string>& regexes) {
  return regexes.size() == 1 ? regexes[0] : absl::StrCat("(", absl::StrJoin(regexes, "|"), ")");
}

// A regular expression in pieces. `number` is that of a block, or empty outside the blocks.
struct Pattern {
  std::string start;
  std::string number;
  std::string middle;
  std::string end;

  std::string Key(std::string_view for_number) const {
    return absl::StrCat(start, " ", for_number, " ", middle, " ", end);
  }
};

// The patterns that match an unwrapped name. Those that may stand for it come first, from loose to
// strict, and are `own_count` many.
struct Patterns {
  std::vector<Pattern> all;
  size_t own_count = 0;
};

Patterns PatternsOf(const std::string& name, const std::string& wrappers) {
  const std::vector<std::string_view> path = absl::StrSplit(name, '.');
  const Parts parts = path;
  const std::string end =
      RegexOf(path.back()) + (path.back().ends_with("experts") ? R"((\..*)?)" : "");
  const Pattern outside{.start = std::string(kAnyModules), .end = end};
  Patterns result;
  for (size_t i = 1; i + 1 < parts.size(); ++i) {
    if (!IsNumber(parts[i])) continue;
    const std::string list = absl::StrCat(kAnyModules, PathRegex(parts.subspan(i - 1, 1)));
    const std::string number(parts[i]);
    const std::string middle = R"(\.)" + PathRegex(parts.subspan(i + 1, parts.size() - i - 2));
    result.all.push_back({list, number, absl::StrCat(R"(\.)", kAnyModules), end});
    result.all.push_back({list, number, middle, end});
    if (result.own_count > 0) continue;
    result.all.push_back({PathRegex(parts.first(i), wrappers), number, middle, end});
    result.own_count = result.all.size();
  }
  if (result.own_count > 0) {
    result.all.push_back(outside);
    return result;
  }
  const Pattern whole{.start = PathRegex(parts.first(parts.size() - 1), wrappers) + wrappers,
                      .end = end};
  if (IsNumber(path.back())) return {{whole}, 1};
  return {{outside, whole}, 2};
}

// Which group the layers that a pattern matches are in.
class Owners {
 public:
  void Add(const Pattern& pattern, size_t group) {
    for (const std::string_view number : {std::string_view(pattern.number), kAnyNumber}) {
      size_t& owner = owners_.try_emplace(pattern.Key(number), group).first->second;
      if (owner != group) owner = kSeveral;
    }
  }
  bool HasOne(const std::string& key) const { return owners_.at(key) != kSeveral; }

 private:
  static constexpr size_t kSeveral = -1;

  std::unordered_map<std::string, size_t> owners_;
};

struct Alias {
  std::string layer;
  Patterns patterns;
  bool is_fused = false;
};

// A fused name counts only if no layer has it already.
std::vector<std::vector<Alias>> AliasesOf(std::span<const std::vector<std::string>> groups,
                                          const Architecture& architecture) {
  const std::string wrappers = WrappersRegex(architecture);
  std::vector<std::vector<Alias>> aliases(groups.size());
  std::set<std::string> taken;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const std::string& layer : groups[group]) {
      std::vector<std::string> names = architecture.ModuleNames(layer);
      if (std::string own = architecture.Unwrapped(layer); own != names[0]) names.push_back(own);
      for (const std::string& name : names) {
        aliases[group].push_back({layer, PatternsOf(name, wrappers)});
        taken.insert(name);
      }
    }
  }
  std::map<std::string, std::map<size_t, int>> part_counts;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const std::string& layer : groups[group]) {
      for (const std::string& name : architecture.FusedNames(architecture.Unwrapped(layer))) {
        ++part_counts[name][group];
      }
    }
  }
  for (const auto& [name, counts] : part_counts) {
    const auto [group, count] = *counts.begin();
    if (counts.size() > 1 || count == 1 || taken.contains(name)) continue;
    aliases[group].push_back({name, PatternsOf(name, wrappers), /*is_fused=*/true});
  }
  return aliases;
}

std::vector<std::string> JoinPatterns(const std::vector<Alias>& aliases, const Owners& owners) {
  std::vector<std::string> targets;
  std::map<std::tuple<std::string, std::string, std::string>, std::set<std::string>> numbers;
  for (const Alias& alias : aliases) {
    const auto own = std::span(alias.patterns.all).first(alias.patterns.own_count);
    const auto loosest =
        std::ranges::find_if(own, [&](const Pattern& p) { return owners.HasOne(p.Key(p.number)); });
    const bool is_bare = !alias.is_fused && SplitName(alias.layer).first.empty() &&
                         own.front().end == RegexOf(alias.layer) && !alias.layer.ends_with("_proj");
    if (loosest == own.end() || is_bare) {
      if (!alias.is_fused) targets.push_back(alias.layer);
      continue;
    }
    const bool is_any = !loosest->number.empty() && owners.HasOne(loosest->Key(kAnyNumber));
    numbers[{loosest->start, loosest->middle, loosest->end}].emplace(is_any ? kAnyNumber
                                                                            : loosest->number);
  }
  std::map<std::string, std::vector<std::string>> ends;
  for (const auto& [pieces, unsorted] : numbers) {
    const auto& [start, middle, end] = pieces;
    std::vector<std::string> sorted(unsorted.begin(), unsorted.end());
    std::ranges::sort(sorted, NaturalLess);
    ends[absl::StrCat(start, AnyOf(sorted), middle)].push_back(end);
  }
  for (const auto& [start, all] : ends)
    targets.push_back(absl::StrCat("re:", start, AnyOf(all), "$"));
  return targets;
}

}  // namespace

std::string RegexOf(std::string_view text) {
  std::string regex;
  for (const char c : text) {
    if (absl::ascii_ispunct(c) && c != '_') regex += '\\';
    regex += c;
  }
  return regex;
}

std::vector<std::vector<std::string>> TargetsOf(std::span<const std::vector<std::string>> groups,
                                                const std::set<std::string>& expert_parts,
                                                const Architecture& architecture) {
  const std::vector<std::vector<Alias>> aliases = AliasesOf(groups, architecture);
  Owners owners;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const Alias& alias : aliases[group]) {
      for (const Pattern& pattern : alias.patterns.all) owners.Add(pattern, group);
    }
  }
  std::set<std::string> parts = expert_parts;
  parts.insert({"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"});
  const std::string wrappers = WrappersRegex(architecture);
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const std::string& layer : groups[group]) {
      if (!layer.ends_with("experts")) continue;
      for (const std::string& part : parts) {
        const std::string name = absl::StrCat(architecture.Unwrapped(layer), ".0.", part);
        for (const Pattern& pattern : PatternsOf(name, wrappers).all) owners.Add(pattern, group);
      }
    }
  }
  std::vector<std::vector<std::string>> targets;
  targets.reserve(aliases.size());
  for (const std::vector<Alias>& of_group : aliases) {
    targets.push_back(JoinPatterns(of_group, owners));
  }
  return targets;
}

std::string TowerTarget(std::string_view tower, const Architecture& architecture) {
  const std::vector<std::string_view> parts = absl::StrSplit(tower, '.');
  const std::string path = PathRegex(parts, WrappersRegex(architecture));
  return absl::StrCat("re:", path.substr(0, path.size() - 2), R"((\..*)?$)");
}

}  // namespace quantd::checkpoint
