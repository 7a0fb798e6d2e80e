#include "client/checkpoint/architecture.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/names.h"

namespace quantd::checkpoint {
namespace {

constexpr std::pair<const char*, Role> kRoleKeys[] = {
    {"linear", Role::kLinear}, {"transposed", Role::kLinear}, {"embedding", Role::kEmbedding},
    {"head", Role::kHead},     {"router", Role::kRouter},     {"other", Role::kOther}};
constexpr std::pair<const char*, Trait> kTraitKeys[] = {
    {"transposed", Trait::kTransposed},
    {"tied", Trait::kTied},
    {"initialized", Trait::kInitialized},
    {"overwritten", Trait::kOverwritten},
    {"joined", Trait::kJoined},
    {"reshaped", Trait::kReshaped},
    {"permuted", Trait::kPermuted},
    {"floats_in_vllm", Trait::kFloatInVllm},
    {"floats_in_sglang", Trait::kFloatInSglang}};

// What servers fuse in most models, with the parts. A row of the table adds its own.
constexpr std::pair<const char*, const char*> kUsualFusions[] = {
    {"qkv_proj", "q_proj k_proj v_proj"},
    {"qkv_proj", "query key value"},
    {"qkv_proj", "q_lin k_lin v_lin"},
    {"qkv_proj", "wq wk wv"},
    {"gate_up_proj", "gate_proj up_proj"},
    {"gate_up_proj", "w1 w3"},
    {"fused_qkv_a_proj", "q_a_proj kv_a_proj_with_mqa"},
    {"fused_qkv_a_proj_with_mqa", "q_a_proj kv_a_proj_with_mqa"},
    {"in_proj_qkvz", "in_proj_qkv in_proj_z"},
    {"in_proj_ba", "in_proj_b in_proj_a"},
    {"to_qkv", "to_q to_k to_v"},
    {"to_added_qkv", "add_q_proj add_k_proj add_v_proj"},
};

constexpr std::string_view kUsualTowers =
    "visual vision_tower vision_model vision_encoder vision_backbone image_encoder embed_vision "
    "audio_tower audio_model audio_encoder embed_audio multi_modal_projector mm_projector mlp1";

// The line of the table that starts so; null if there is none.
Json TableLine(std::string_view start) {
  for (const std::string_view line : absl::StrSplit(ArchitectureTable(), '\n')) {
    if (line.starts_with(start)) return ParseJsonObject(line).value_or(Json());
  }
  return {};
}

Json RowOf(const std::string& model_type) {
  return TableLine(absl::StrCat(R"({"model_type":")", model_type, R"(",)"));
}

// Spells out each "parent.{a,b}", below `module`.
std::vector<std::string> Expanded(const Json& patterns, std::string_view module) {
  std::vector<std::string> names;
  for (const Json& pattern : patterns) {
    auto [parent, own] = SplitName(pattern.get_ref<const std::string&>());
    for (const std::string_view one : absl::StrSplit(own, absl::ByAnyChar("{,}"))) {
      if (!one.empty()) names.push_back(TensorName(module, TensorName(parent, one)));
    }
  }
  return names;
}

Role RoleByName(std::string_view name) {
  const std::string layer = absl::AsciiStrToLower(name);
  std::vector<std::string_view> path = absl::StrSplit(layer, '.');
  while (path.size() > 1 && IsNumber(path.back())) path.pop_back();
  const std::string_view last = path.back();
  if (absl::StrContains(last, "norm") || last.starts_with("ln_")) return Role::kNorm;
  // The last of these are those of multi-token prediction.
  if (absl::StrContains(layer, "lm_head") || layer.ends_with("predictions.decoder") ||
      layer.ends_with("pooler.dense") || IsOneOf(path.front(), "cls classifier") ||
      IsOneOf(layer, "output mtp.fc") ||
      IsOneOf(last,
              "embed_out classifier pre_classifier score qa_outputs vocab_transform "
              "vocab_projector head eh_proj")) {
    return Role::kHead;
  }
  if (absl::StrContains(last, "embed") || last.ends_with("_emb") ||
      IsOneOf(last, "emb wte wpe shared relative_attention_bias")) {
    return Role::kEmbedding;
  }
  const bool routes =
      absl::StrContains(layer, "router") || IsOneOf(last, "gate wg shared_expert_gate");
  return routes ? Role::kRouter : Role::kLinear;
}

// Puts the numbers of `name` in place of the stars of `pattern`, in order.
std::string WithNumbersOf(std::string_view name, const std::string& pattern) {
  std::vector<std::string_view> numbers = absl::StrSplit(name, '.');
  std::erase_if(numbers, [](std::string_view part) { return !IsNumber(part); });
  std::vector<std::string_view> parts = absl::StrSplit(pattern, '.');
  auto number = numbers.begin();
  for (std::string_view& part : parts) {
    if (part == "*" && number != numbers.end()) part = *number++;
  }
  return absl::StrJoin(parts, ".");
}

// The module that has the experts of a stack, once they are apart.
std::string ExpertsBeside(std::string_view tensor) {
  const std::string_view parent = SplitName(absl::StripSuffix(tensor, ".weight")).first;
  return parent.ends_with("experts") ? std::string(parent) : TensorName(parent, "experts");
}

}  // namespace

std::string_view Name(Role role) {
  constexpr std::string_view kNames[] = {
      "", "embedding", "norm", "output head", "router", "vision or audio tower", "no linear layer"};
  return kNames[static_cast<int>(role)];
}

std::string Stack::Layer(int64_t expert, size_t part) const {
  return absl::StrCat(experts, ".", expert, ".", parts[part]);
}

std::string LoaderVersion(std::string_view loader) { return Word(TableLine("{"), loader); }

Architecture::Architecture(ModelSettings settings) : settings_(std::move(settings)) {
  for (const auto& [whole, parts] : kUsualFusions) AddFused(whole, absl::StrSplit(parts, ' '));
  // The row of a multimodal model describes its default language model, which may not be this one.
  if (const Json row = RowOf(settings_.model_type); row.is_object()) AddRow(row, /*is_outer=*/true);
  if (const Json row = RowOf(settings_.text_model_type); row.is_object()) {
    AddRow(row, /*is_outer=*/false);
  }
  for (const auto& [module, model_type] : settings_.half_types) {
    if (const Json row = RowOf(model_type); row.is_object())
      AddRow(row, /*is_outer=*/false, module);
  }
}

void Architecture::AddRow(const Json& row, bool is_outer, std::string_view module) {
  const auto below = [&](const std::string& name) { return TensorName(module, name); };
  if (is_outer) family_ = row.value("family", settings_.model_type);
  for (const auto& [key, value] : row.items()) {
    if (is_outer || !IsOneOf(key, "vllm sglang")) keys_.insert(key);
  }
  const std::string base = row.value("base", "model");
  if (std::ranges::count(wrappers_, base) == 0) wrappers_.push_back(base);
  const std::string experts = Word(row, "experts");
  if (is_outer ||
      (!experts.empty() && (expert_loading_ != ExpertLoading::kMerged || !is_known()))) {
    expert_loading_ = experts == "merged"       ? ExpertLoading::kMerged
                      : experts == "stacked"    ? ExpertLoading::kStacked
                      : experts == "sequential" ? ExpertLoading::kSequential
                                                : ExpertLoading::kLinear;
  }
  for (const auto& [from, to] : Member(row, "renames").items()) {
    renames_.emplace(below(from), below(to));
  }
  for (const Json& tower : Member(row, "tower")) towers_.insert(below(tower));
  for (const Json& ending : Member(row, "cut_endings")) cut_endings_.emplace(ending);
  for (const auto& [key, role] : kRoleKeys) {
    for (const std::string& pattern : Expanded(Member(row, key), module)) {
      roles_[pattern] = role;
      roles_.emplace(Renamed(pattern), role);
      if (role == Role::kHead && !absl::StrContains(pattern, '*')) heads_.push_back(pattern);
    }
  }
  for (const auto& [key, trait] : kTraitKeys) {
    for (const std::string& pattern : Expanded(Member(row, key), module)) {
      traits_[pattern].insert(trait);
      traits_[Renamed(pattern)].insert(trait);
    }
  }
  for (const auto& [pattern, pieces] : Member(row, "cuts").items()) {
    cuts_[below(pattern)] = Expanded(pieces, module);
    traits_[below(pattern)].insert(Trait::kCut);
  }
  for (const auto& [whole, parts] : Member(row, "fused").items()) AddFused(whole, parts);
  for (const auto& [tensor, stack] : Member(row, "stacks").items()) {
    stacks_[below(tensor)] = {below(tensor), ExpertsBeside(below(tensor)), stack["parts"],
                              stack["transposed"]};
  }
}

// Sets that have a part in common get one key.
void Architecture::AddFused(const std::string& whole, const std::vector<std::string>& parts) {
  const std::string key = fusion_keys_.try_emplace(parts[0], parts[0]).first->second;
  for (const std::string& part : parts) {
    fused_names_[part].insert(whole);
    const std::string old = fusion_keys_.try_emplace(part, key).first->second;
    for (auto& [other, its_key] : fusion_keys_) {
      if (its_key == old) its_key = key;
    }
  }
}

std::string Architecture::Unwrapped(std::string_view layer) const {
  std::vector<std::string_view> parts = absl::StrSplit(layer, '.');
  // The name before the first number is that of the list of blocks.
  const auto end = std::max(std::ranges::find_if(parts, IsNumber), parts.begin() + 1) - 1;
  const auto wraps = [&](std::string_view part) { return std::ranges::count(wrappers_, part) > 0; };
  parts.erase(std::remove_if(parts.begin(), end, wraps), end);
  return absl::StrJoin(parts, ".");
}

std::string Architecture::PatternOf(std::string_view layer) const {
  return WithoutNumbers(Unwrapped(layer));
}

// The longest start that is listed counts.
std::string Architecture::Renamed(const std::string& unwrapped) const {
  if (renames_.empty()) return unwrapped;
  const std::string pattern = WithoutNumbers(unwrapped);
  for (std::string_view start = pattern; !start.empty(); start = SplitName(start).first) {
    const auto found = renames_.find(start);
    if (found == renames_.end()) continue;
    return WithNumbersOf(unwrapped, found->second + pattern.substr(start.size()));
  }
  return unwrapped;
}

std::string Architecture::ModuleName(std::string_view layer) const {
  return Renamed(Unwrapped(layer));
}

std::vector<std::string> Architecture::ModuleNames(std::string_view layer) const {
  const auto found = cuts_.find(PatternOf(layer));
  if (found == cuts_.end()) return {ModuleName(layer)};
  std::vector<std::string> names;
  for (const std::string& pattern : found->second) names.push_back(WithNumbersOf(layer, pattern));
  return names;
}

std::string Architecture::TowerOf(std::string_view layer) const {
  const std::string pattern = PatternOf(layer);
  for (std::string_view start = pattern; !start.empty(); start = SplitName(start).first) {
    if (towers_.contains(std::string(start))) return std::string(start);
  }
  if (roles_.contains(pattern)) return "";
  for (const std::string_view part : absl::StrSplit(pattern, '.')) {
    if (part == "*") break;
    if (IsOneOf(part, kUsualTowers)) return std::string(part);
  }
  return "";
}

Role Architecture::RoleOf(std::string_view layer) const {
  if (const auto found = roles_.find(PatternOf(layer)); found != roles_.end()) return found->second;
  const Role role = RoleByName(layer);
  return role == Role::kNorm || TowerOf(layer).empty() ? role : Role::kTower;
}

bool Architecture::Is(Trait trait, std::string_view layer) const {
  const auto lists = [&](std::string_view pattern) {
    const auto found = traits_.find(pattern);
    return found != traits_.end() && found->second.contains(trait);
  };
  if (trait == Trait::kTied &&
      (RoleOf(layer) == Role::kEmbedding || RoleOf(layer) == Role::kHead)) {
    if (settings_.ties_embeddings) return *settings_.ties_embeddings;
    if (RoleOf(layer) == Role::kEmbedding) return Has("tied");
  }
  // Other settings give other layers, such as T5's wi_0, which are likely treated as the listed
  // are.
  if (trait == Trait::kInitialized && Has("initialized") && !roles_.contains(PatternOf(layer))) {
    return RoleOf(layer) == Role::kLinear;
  }
  return lists(PatternOf(layer)) || (trait == Trait::kReshaped && lists(TowerOf(layer)));
}

std::vector<std::string> Architecture::ImpliedHeads() const {
  std::vector<std::string> heads = heads_;
  if (heads.empty()) heads.emplace_back("lm_head");
  if (family_ == "BERT") heads.insert(heads.end(), {"pooler.dense", "classifier"});
  return heads;
}

std::vector<std::string> Architecture::FusedNames(std::string_view layer) const {
  const auto [parent, own] = SplitName(layer);
  std::vector<std::string> names;
  if (const auto found = fused_names_.find(own); found != fused_names_.end()) {
    for (const std::string& whole : found->second) names.push_back(TensorName(parent, whole));
  }
  return names;
}

std::string Architecture::PartnersKey(std::string_view layer) const {
  const std::string_view experts = ExpertsOf(layer);
  return experts.empty() ? FusionKey(layer) : std::string(experts);
}

std::string Architecture::FusionKey(std::string_view layer) const {
  const auto [parent, own] = SplitName(layer);
  const auto found = fusion_keys_.find(own);
  if (found == fusion_keys_.end()) return "";
  // In attention to another sequence, the queries have other inputs than the keys and values.
  const bool crosses = absl::StrContains(absl::AsciiStrToLower(parent), "cross") ||
                       parent.ends_with("encoder_attn") || parent.ends_with("EncDecAttention");
  return crosses && own.starts_with('q') ? "" : TensorName(parent, found->second);
}

std::optional<Stack> Architecture::FindStack(std::string_view tensor) const {
  Stack stack;
  const auto [parent, own] = SplitName(tensor);
  if (const auto found = stacks_.find(PatternOf(tensor)); found != stacks_.end()) {
    stack = found->second;
  } else if (parent.ends_with("experts") && IsOneOf(own, "gate_up_proj up_proj down_proj")) {
    const bool numbers_them = roles_.contains(PatternOf(parent) + ".*.w1");
    stack.parts = {numbers_them ? "w2" : std::string(own)};
    if (own == "gate_up_proj") {
      stack.parts = {numbers_them ? "w1" : "gate_proj", numbers_them ? "w3" : "up_proj"};
    }
  } else {
    return std::nullopt;
  }
  stack.tensor = tensor;
  stack.experts = ExpertsBeside(tensor);
  return stack;
}

std::vector<Stack> Architecture::StacksOf(std::string_view experts) const {
  std::vector<Stack> stacks;
  const std::string_view block = SplitName(experts).first;
  for (const auto& [pattern, stack] : stacks_) {
    if (stack.experts != PatternOf(experts)) continue;
    const size_t block_size = SplitName(stack.experts).first.size();
    stacks.push_back({absl::StrCat(block, pattern.substr(block_size)), std::string(experts),
                      stack.parts, stack.transposed});
  }
  return stacks;
}

}  // namespace quantd::checkpoint
