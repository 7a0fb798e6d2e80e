#include "client/checkpoint/family.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace quantd::checkpoint {
namespace {

struct Family {
  std::string_view name;
  std::string_view model_types;
};

constexpr Family kFamilies[] = {
    {"Llama", "llama llama4 llama4_text smollm3"},
    {"Qwen", "qwen2 qwen3 qwen2_moe qwen3_moe qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe"},
    {"Mistral", "mistral ministral mistral3 mixtral"},
    {"GPT-2", "gpt2 openai-gpt"},
    {"BERT", "bert roberta xlm-roberta distilbert"},
};

constexpr std::string_view kFusedLayers[] = {
    "q_proj k_proj v_proj",
    "gate_proj up_proj",
    "w1 w3",
    "query key value",
    "q_lin k_lin v_lin",
    "wq wk wv",
    "q_a_proj kv_a_proj_with_mqa",
};

// `words` are separated by spaces.
bool IsOneOf(std::string_view word, std::string_view words) {
  const auto all = absl::StrSplit(words, ' ');
  return std::find(all.begin(), all.end(), word) != all.end();
}

// Whether fused experts are [E, inputs, outputs]; nothing if their shapes fit neither way.
// Families and versions differ, so shapes come first: with H the hidden size and I the experts',
// gate_up_proj and down_proj are [E, 2I, H] and [E, H, I], or else [E, H, 2I] and [E, I, H].
std::optional<bool> AreExpertsTransposed(const SafetensorsEntries& entries, std::string_view parent,
                                         const Shape& shape, bool is_down,
                                         const Architecture& architecture) {
  const auto other = entries.find(TensorName(parent, is_down ? "gate_up_proj" : "down_proj"));
  if (other != entries.end() && other->second.shape.size() == 3) {
    const Shape& up = is_down ? other->second.shape : shape;
    const Shape& down = is_down ? shape : other->second.shape;
    if (up[1] == 2 * down[2] && up[2] == down[1]) return false;
    if (up[1] == down[2] && up[2] == 2 * down[1]) return true;
    return std::nullopt;
  }
  const int64_t hidden = architecture.hidden_size;
  if ((shape[1] == hidden) != (shape[2] == hidden)) return (shape[1] == hidden) != is_down;
  return IsOneOf(architecture.model_type, "llama4 llama4_text qwen3_vl_moe");
}

// Each expert becomes layers of its own, which is how loaders take quantized ones.
Matrices SplitExperts(const SafetensorsEntries& entries, const Matrix& whole, const Shape& shape,
                      const Architecture& architecture) {
  const auto [parent, part] = SplitName(whole.tensor);
  const bool is_known = architecture.model_type.empty() || !FamilyName(architecture).empty();
  if (!is_known || entries.contains(whole.tensor + "_bias")) {
    return {.why_none = "fused experts of an unknown family"};
  }
  const bool is_down = part == "down_proj";
  const std::optional<bool> transposed =
      AreExpertsTransposed(entries, parent, shape, is_down, architecture);
  Matrix matrix = whole;
  matrix.transposed = transposed.value_or(false);
  matrix.stored_rows = shape[matrix.transposed ? 2 : 1];
  matrix.k = shape[matrix.transposed ? 1 : 2];
  matrix.n = matrix.stored_rows / (is_down ? 1 : 2);
  constexpr int64_t kMaxExperts = 1 << 14;
  if (!transposed || (!is_down && matrix.stored_rows % 2 != 0) || shape[0] > kMaxExperts) {
    return {.why_none = "fused experts of an unknown shape"};
  }
  const bool is_mixtral = architecture.model_type == "mixtral";
  std::vector<std::string_view> names = {is_mixtral ? "w2" : "down_proj"};
  if (!is_down) names = {is_mixtral ? "w1" : "gate_proj", is_mixtral ? "w3" : "up_proj"};
  Matrices result;
  for (matrix.expert = 0; matrix.expert < shape[0]; ++matrix.expert) {
    matrix.first_row = 0;
    for (const std::string_view name : names) {
      matrix.layer = absl::StrCat(parent, ".", matrix.expert, ".", name);
      result.matrices.push_back(matrix);
      matrix.first_row += matrix.n;
    }
  }
  return result;
}

}  // namespace

std::string_view FamilyName(const Architecture& architecture) {
  for (const Family& family : kFamilies) {
    if (IsOneOf(architecture.model_type, family.model_types)) return family.name;
  }
  return "";
}

std::string GuessModelType(const SafetensorsEntries& entries) {
  // Other families have these names too, but for matrices with more rows than columns.
  for (const auto& [name, entry] : entries) {
    if (entry.shape.size() != 2 || entry.size_bytes == 0) continue;
    if ((name.ends_with("attn.c_attn.weight") && entry.shape[1] == 3 * entry.shape[0]) ||
        (name.ends_with("mlp.c_fc.weight") && entry.shape[1] == 4 * entry.shape[0])) {
      return "gpt2";
    }
  }
  return "";
}

bool IsStoredTransposed(const Architecture& architecture, std::string_view layer) {
  return FamilyName(architecture) == "GPT-2" &&
         IsOneOf(SplitName(layer).second, "c_attn q_attn c_proj c_fc");
}

std::vector<std::string> ImpliedHeads(const Architecture& architecture) {
  if (FamilyName(architecture) != "BERT") return {"lm_head"};
  return {"cls.predictions.decoder", "lm_head.decoder", "vocab_projector", "pooler.dense",
          "classifier"};
}

std::string_view TowerOf(std::string_view layer) {
  for (const std::string_view name : absl::StrSplit(layer, '.')) {
    if (IsOneOf(name, "visual vision_tower vision_model audio_tower multi_modal_projector")) {
      return name;
    }
  }
  return "";
}

std::string_view RoleOf(std::string_view name) {
  const std::string layer = absl::AsciiStrToLower(name);
  std::vector<std::string_view> path = absl::StrSplit(layer, '.');
  while (path.size() > 1 && std::ranges::all_of(path.back(), absl::ascii_isdigit)) path.pop_back();
  const std::string_view last = path.back();
  if (absl::StrContains(last, "norm") || last.starts_with("ln_")) return kNormRole;
  if (absl::StrContains(layer, "lm_head") || layer.ends_with("predictions.decoder") ||
      layer.ends_with("pooler.dense") || IsOneOf(path.front(), "cls classifier") ||
      IsOneOf(layer, "output head") ||
      IsOneOf(last,
              "embed_out classifier pre_classifier score qa_outputs vocab_transform "
              "vocab_projector")) {
    return "output head";
  }
  if (!TowerOf(name).empty()) return kTowerRole;
  if (absl::StrContains(last, "embed") || last.ends_with("_emb") ||
      IsOneOf(last, "emb wte wpe shared relative_attention_bias")) {
    return kEmbeddingRole;
  }
  if (absl::StrContains(layer, "router") || IsOneOf(last, "gate shared_expert_gate")) {
    return "router";
  }
  return "";
}

std::string FusionKey(std::string_view layer) {
  const auto [parent, last] = SplitName(layer);
  // In attention to another sequence, queries and keys have different inputs.
  if (absl::StrContains(parent, "cross") || parent.ends_with("encoder_attn")) return "";
  for (const std::string_view names : kFusedLayers) {
    if (IsOneOf(last, names)) return TensorName(parent, names);
  }
  return "";
}

std::string TensorName(std::string_view layer, std::string_view part) {
  return absl::StrCat(layer, layer.empty() ? "" : ".", part);
}

std::pair<std::string_view, std::string_view> SplitName(std::string_view tensor) {
  const size_t dot = tensor.rfind('.');
  if (dot == std::string_view::npos) return {"", tensor};
  return {tensor.substr(0, dot), tensor.substr(dot + 1)};
}

bool NaturalLess(const std::string& a, const std::string& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

Matrices ListMatrices(const SafetensorsEntries& entries, const std::string& name,
                      const Architecture& architecture) {
  const SafetensorsEntry& entry = entries.at(name);
  const Shape& shape = entry.shape;
  const auto [layer, part] = SplitName(name);
  const bool is_experts = SplitName(layer).second == "experts" && shape.size() == 3 &&
                          IsOneOf(part, "gate_up_proj down_proj");
  if (!is_experts && part != "weight") {
    return {.why_none = part == "bias" ? "bias" : "not named *.weight"};
  }
  if (!is_experts && shape.size() != 2) return {.why_none = "not a matrix"};
  if (!entry.dtype() || !IsWideFloat(*entry.dtype())) return {.why_none = "not F16, BF16 or F32"};
  if (entry.size_bytes == 0) return {.why_none = "empty"};

  Matrix matrix{.layer = std::string(layer), .tensor = name, .dtype = *entry.dtype()};
  if (is_experts) return SplitExperts(entries, matrix, shape, architecture);
  matrix.transposed = IsStoredTransposed(architecture, layer);
  matrix.n = matrix.stored_rows = shape[matrix.transposed ? 1 : 0];
  matrix.k = shape[matrix.transposed ? 0 : 1];
  return {.matrices = {matrix}};
}

}  // namespace quantd::checkpoint
