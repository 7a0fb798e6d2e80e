#include "client/checkpoint/names.h"

#include <fnmatch.h>

#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace quantd::checkpoint {

std::string TensorName(std::string_view layer, std::string_view part) {
  return absl::StrCat(layer, layer.empty() ? "" : ".", part);
}

std::pair<std::string_view, std::string_view> SplitName(std::string_view tensor) {
  const size_t dot = tensor.rfind('.');
  if (dot == std::string_view::npos) return {"", tensor};
  return {tensor.substr(0, dot), tensor.substr(dot + 1)};
}

bool IsNumber(std::string_view part) {
  return !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string WithoutNumbers(std::string_view name) {
  std::vector<std::string_view> parts = absl::StrSplit(name, '.');
  for (std::string_view& part : parts) {
    if (IsNumber(part)) part = "*";
  }
  return absl::StrJoin(parts, ".");
}

std::string_view ExpertsOf(std::string_view layer) {
  const auto [experts, number] = SplitName(SplitName(layer).first);
  return experts.ends_with("experts") && IsNumber(number) ? experts : "";
}

bool IsCacheScale(std::string_view tensor) {
  return IsOneOf(SplitName(tensor).second, "k_scale v_scale");
}

bool NaturalLess(const std::string& a, const std::string& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

bool Matches(std::string_view pattern, std::string_view name) {
  return fnmatch(absl::StrCat("*.", pattern, ".*").c_str(), absl::StrCat(".", name, ".").c_str(),
                 0) == 0;
}

bool IsOneOf(std::string_view word, std::string_view words) {
  for (const std::string_view one : absl::StrSplit(words, ' ')) {
    if (one == word) return true;
  }
  return false;
}

}  // namespace quantd::checkpoint
