// What the layers of a model are and what loaders call them, from the table of architectures.
// docs/architectures.md describes its rows. For a layer that it does not list, the name must tell.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/json.h"
#include "formats/dtype.h"

namespace quantd::checkpoint {

enum class Role : uint8_t { kLinear, kEmbedding, kNorm, kHead, kRouter, kTower, kOther };
// Such as "output head"; empty for kLinear.
std::string_view Name(Role role);

enum class Trait : uint8_t {
  kTransposed,   // It is stored as [inputs, outputs].
  kTied,         // It is a head and an embedding at once.
  kInitialized,  // transformers looks for its `weight` after loading,
  kOverwritten,  // changes that,
  kJoined,       // joins it to another layer,
  kCut,          // deals its rows out to several,
  kReshaped,     // or changes it in a way that a config cannot follow.
  kPermuted,     // The servers reorder its rows.
  kFloatInVllm,  // These two build it in floats, whatever the config says.
  kFloatInSglang,
};

// How transformers takes the experts of a block.
enum class ExpertLoading : uint8_t {
  kLinear,      // As ordinary layers, if there are any.
  kMerged,      // It stacks their layers as it loads them.
  kStacked,     // Only as stacks.
  kSequential,  // As stacks, but as layers from compressed-tensors.
};

// A tensor of [experts, outputs, inputs]. The outputs of expert 7 are those of the layers
// `experts`.7.`parts`[0], and so on.
struct Stack {
  std::string tensor;
  std::string experts;
  std::vector<std::string> parts;
  bool transposed = false;  // It is [experts, inputs, outputs].

  std::string Layer(int64_t expert, size_t part) const;
};

// What config.json says; empty and 0 where it does not.
struct ModelSettings {
  std::string model_type;
  std::string text_model_type;  // Of the language model within it.
  // Where any two models were joined: the model_type of "encoder" and of "decoder".
  std::map<std::string, std::string> half_types;
  int64_t hidden_size = 0;
  std::optional<bool> ties_embeddings;
  std::optional<DType> dtype;  // Where the config has none, loaders take that of the weights.
};

// The version of "transformers", "vllm" or "sglang" that the table describes.
std::string LoaderVersion(std::string_view loader);

// Layers are named as in the checkpoint, or as transformers names their modules.
class Architecture {
 public:
  explicit Architecture(ModelSettings settings = {});

  const std::string& model_type() const { return settings_.model_type; }
  int64_t hidden_size() const { return settings_.hidden_size; }
  std::optional<DType> dtype() const { return settings_.dtype; }
  // Such as "Llama"; empty for one that the table lacks.
  const std::string& family() const { return family_; }
  bool is_known() const { return !family_.empty(); }
  // Whether its row has this key, such as "vllm" if vLLM has the architecture.
  bool Has(std::string_view key) const { return keys_.contains(key); }
  ExpertLoading expert_loading() const { return expert_loading_; }

  Role RoleOf(std::string_view layer) const;
  bool Is(Trait trait, std::string_view layer) const;
  // The start of the name of a layer of kTower, such as "visual"; or else empty.
  std::string TowerOf(std::string_view layer) const;
  // All that the table knows, under both of their names.
  const std::set<std::string>& towers() const { return towers_; }
  // For each rule by which transformers cuts a `weight`, how the name of its first piece ends.
  const std::set<std::string>& cut_endings() const { return cut_endings_; }
  // The heads that a loader builds although a checkpoint may lack them, being tied or new.
  std::vector<std::string> ImpliedHeads() const;

  // Modules such as "model", which loaders add and drop at the start of a name.
  const std::vector<std::string>& wrappers() const { return wrappers_; }
  std::string Unwrapped(std::string_view layer) const;
  // transformers' name for the layer, unwrapped.
  std::string ModuleName(std::string_view layer) const;
  // The same with the names of all its pieces, if transformers cuts it.
  std::vector<std::string> ModuleNames(std::string_view layer) const;

  // The layers that servers make of this one and its siblings, such as "a.qkv_proj" for "a.q_proj".
  std::vector<std::string> FusedNames(std::string_view layer) const;
  // What the layers that end up in one matrix have in common; empty for any other layer.
  std::string FusionKey(std::string_view layer) const;
  // The same, but for an expert its module: servers make one of all the experts of a block.
  std::string PartnersKey(std::string_view layer) const;

  // What a tensor of this name is if it has three axes. Its shape may overrule `transposed`.
  std::optional<Stack> FindStack(std::string_view tensor) const;
  // The stacks in which the architecture keeps these experts; none if it keeps them apart.
  std::vector<Stack> StacksOf(std::string_view experts) const;

 private:
  template <typename T>
  using ByName = std::map<std::string, T, std::less<>>;

  // `module` holds the row's layers, unless it is empty.
  void AddRow(const Json& row, bool is_outer, std::string_view module = "");
  void AddFused(const std::string& whole, const std::vector<std::string>& parts);
  std::string PatternOf(std::string_view layer) const;
  std::string Renamed(const std::string& unwrapped) const;

  ModelSettings settings_;
  std::string family_;
  std::set<std::string, std::less<>> keys_;
  ExpertLoading expert_loading_ = ExpertLoading::kMerged;
  std::vector<std::string> wrappers_ = {"model", "language_model"};
  std::set<std::string> towers_;
  std::set<std::string> cut_endings_;
  std::vector<std::string> heads_;
  ByName<std::set<std::string>> fused_names_;  // By the last names of layers,
  ByName<std::string> fusion_keys_;            // and so are these.
  // By PatternOf.
  ByName<std::string> renames_;
  ByName<std::vector<std::string>> cuts_;
  ByName<Role> roles_;
  ByName<std::set<Trait>> traits_;
  ByName<Stack> stacks_;
};

// The table's text, which the build embeds.
std::string_view ArchitectureTable();

}  // namespace quantd::checkpoint
