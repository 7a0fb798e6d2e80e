// The rules below hold for the versions that the table of architectures names. Those on
// transformers were run, by tests/loaders; those on the servers were read in their source.

#include "client/checkpoint/loaders.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "client/checkpoint/names.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using enum Outcome;

bool IsFp4(const Layer& layer) {
  return layer.form && CodeTypeOf(layer.form->scheme.preset) == CodeType::kE2m1;
}

// What the rules need to know of all layers together.
struct Overview {
  explicit Overview(const Offer& offer)
      : packs_experts(NeedsFloatExpertsStacked(offer)),
        has_empty_group(NeedsEmptyFp8Group(offer)),
        dtype(DTypeForTransformers(offer)),
        unmatched_cuts(offer.architecture->cut_endings()) {
    if (!dtype) dtype = offer.architecture->dtype();
    std::set<std::string> expert_forms;
    for (const Layer& layer : offer.layers) {
      const std::string form = layer.form ? Describe(*layer.form) : "";
      forms_of_fused[offer.architecture->PartnersKey(layer.name)].insert(form);
      if (!layer.form) continue;
      std::erase_if(unmatched_cuts, [&](const std::string& ending) {
        return offer.architecture->ModuleNames(layer.name).front().ends_with(ending);
      });
      codes.insert(IsWeightOnlyInteger(layer.form->scheme.preset));
      if (ExpertsOf(layer.name).empty()) continue;
      expert_forms.insert(form);
    }
    has_mixed_experts = expert_forms.size() > 1;
  }

  bool packs_experts;
  bool has_empty_group;
  std::optional<DType> dtype;  // In which the result computes.
  // A rule that cuts a `weight` fails unless some quantized layer is named like its first piece.
  std::set<std::string> unmatched_cuts;
  std::map<std::string, std::set<std::string>> forms_of_fused;
  std::set<bool> codes;  // Whether they are packed integers.
  bool has_mixed_experts = false;
};

// One layer before a rule.
struct Case {
  const Offer& offer;
  const Overview& overview;
  const Layer& layer;
  Role role;

  const Architecture& architecture() const { return *offer.architecture; }
  const Form& form() const { return *layer.form; }
  const Scheme& scheme() const { return form().scheme; }
  bool In(std::string_view layouts) const { return IsOneOf(offer.layout, layouts); }
  bool InCompressed() const { return In("compressed_tensors"); }
  bool IsStackedMxfp4() const { return StacksExperts(offer.layout, architecture()); }
  bool Is(Trait trait) const { return architecture().Is(trait, layer.name); }
  bool Is(Preset preset) const { return scheme().preset == preset; }
  bool IsExpert() const { return !ExpertsOf(layer.name).empty(); }
  bool IsExpert(ExpertLoading how) const {
    return IsExpert() && architecture().expert_loading() == how;
  }
  bool IsMerged() const { return IsExpert(ExpertLoading::kMerged); }
  bool IsPerTensor() const { return scheme().group_size == kPerTensor; }
  bool IsInBlocks() const { return Is(Preset::kFp8) && scheme().grouped(); }
  bool HasShortBlocks() const {
    return IsInBlocks() && (form().n % kFp8BlockSize != 0 || form().k % kFp8BlockSize != 0);
  }
  // Whether its codes are in a tensor named `weight`.
  bool KeepsName() const { return form().names_codes_weight() || In("modelopt"); }
  bool HasTransformersScaleNames() const {
    return IsPerTensor() && UsesTransformersScaleNames(offer.layout, offer.loader);
  }
  bool DiffersFromFused() const {
    const std::string key = architecture().PartnersKey(layer.name);
    return !key.empty() && overview.forms_of_fused.at(key).size() > 1;
  }
};

constexpr int Bit(Loader loader) { return 1 << static_cast<int>(loader); }
constexpr int kInTransformers = Bit(Loader::kTransformers);
constexpr int kInVllm = Bit(Loader::kVllm);
constexpr int kInSglang = Bit(Loader::kSglang);
constexpr int kInServers = kInVllm | kInSglang;
constexpr int kInAll = kInTransformers | kInServers;

struct Rule {
  int loaders;
  Outcome outcome;
  std::string_view why;
  bool (*applies)(const Case&);
  bool is_unread = false;
};

// A loader that cannot read a layout gets no further, so no other rule counts.
constexpr Rule kLayoutRules[] = {
    {kInTransformers, kRejects, "it does not read this layout",
     [](const Case& c) { return c.In("modelopt") && IsNvfp4(c.scheme().preset); }},
    {kInTransformers, kRejects, "it does not read this layout",
     [](const Case& c) {
       return !c.In("compressed_tensors fp8 awq gptq gptq_v2") && !c.IsStackedMxfp4();
     },
     /*is_unread=*/true},
    {kInTransformers, kRejects,
     "in this layout it fails on its own rule for cutting a tensor of this architecture",
     [](const Case& c) {
       return c.InCompressed() ? !c.overview.unmatched_cuts.empty()
                               : c.In("fp8") && c.architecture().Has("cut_endings");
     }},
    {kInTransformers, kRejects, "it reads this layout only for models that take tokens",
     [](const Case& c) { return c.In("gptq gptq_v2") && c.architecture().Has("takes_no_tokens"); }},
    {kInTransformers, kMisreads,
     "in awq it makes up scales for the activations of this architecture",
     [](const Case& c) { return c.In("awq") && c.architecture().Has("awq_scales_activation"); }},
    {kInServers, kRejects, "it does not read this layout",
     [](const Case& c) {
       return !c.In("compressed_tensors fp8 awq gptq gptq_v2 modelopt") && !c.IsStackedMxfp4();
     }},
};

constexpr Rule kFloatRules[] = {
    {kInTransformers, kMisreads,
     "beside packed experts it drops those that stay in floats, unless they are stacked",
     [](const Case& c) { return c.overview.packs_experts && c.IsMerged() && !c.layer.is_stacked; }},
    {kInTransformers, kMisreads,
     "beside packed experts it drops float layers that it joins or cuts",
     [](const Case& c) {
       return c.overview.packs_experts && c.role == Role::kLinear &&
              (c.Is(Trait::kJoined) || c.Is(Trait::kReshaped));
     }},
    {kInTransformers, kMisreads, "in compressed_tensors it drops experts that stay in floats",
     [](const Case& c) { return c.InCompressed() && c.IsExpert(ExpertLoading::kSequential); }},
    {kInServers, kRejects, "in this layout it needs all experts quantized",
     [](const Case& c) { return c.IsStackedMxfp4() && c.IsExpert(); }},
};

constexpr Rule kQuantizedRules[] = {
    // What the layer is.
    {kInAll, kMisreads, "it takes this layer only in floats",
     [](const Case& c) { return c.role == Role::kRouter || c.role == Role::kOther; }},
    {kInAll, kMisreads,
     "it ties this layer to another, as a head to an embedding, and takes both only in floats",
     [](const Case& c) { return c.Is(Trait::kTied); }},
    {kInTransformers | kInSglang, kMisreads, "it takes embeddings only in floats",
     [](const Case& c) { return c.role == Role::kEmbedding; }},
    {kInVllm, kRejects, "it takes embeddings only as symmetric integers in compressed_tensors",
     [](const Case& c) {
       return c.role == Role::kEmbedding &&
              !(c.InCompressed() && IsWeightOnlyInteger(c.scheme().preset) && c.scheme().symmetric);
     }},
    {kInServers, kMisreads, "in this layout it takes the head only in floats",
     [](const Case& c) { return c.role == Role::kHead && c.In("fp8 awq"); }},
    {kInServers, kUnknown, "it builds the towers of many models only in floats",
     [](const Case& c) { return c.role == Role::kTower; }},
    {kInTransformers, kMisreads, "it drops the quantized tensors of Conv1D layers",
     [](const Case& c) { return c.Is(Trait::kTransposed) && !c.In("gptq gptq_v2"); }},
    {kInTransformers, kRejects, "it looks for the `weight` of Conv1D layers after loading",
     [](const Case& c) { return c.Is(Trait::kTransposed); }},
    {kInTransformers, kMisreads, "in this layout it passes over the subclass that this layer is",
     [](const Case& c) {
       return c.In("gptq gptq_v2") && c.architecture().Has("subclasses_linear");
     }},
    {kInServers, kRejects, "it transposes the 8-bit codes of Conv1D layers",
     [](const Case& c) { return c.KeepsName() && c.Is(Trait::kTransposed); }},
    {kInTransformers, kRejects,
     "it looks for this layer's `weight` after loading, which packed layers lack",
     [](const Case& c) { return !c.KeepsName() && c.Is(Trait::kInitialized); }},
    {kInTransformers, kMisreads, "it overwrites the weight of this layer after loading",
     [](const Case& c) { return c.Is(Trait::kOverwritten); }},
    {kInTransformers, kMisreads,
     "it cuts this layer by rows, which takes a byte for each code and scales for each row",
     [](const Case& c) {
       return c.Is(Trait::kCut) && (!c.InCompressed() || !c.KeepsName() || c.IsPerTensor() ||
                                    c.IsInBlocks() || c.form().static_input);
     }},
    {kInTransformers, kMisreads, "it reorders or moves this layer as it loads it",
     [](const Case& c) { return c.Is(Trait::kReshaped); }},
    {kInTransformers, kMisreads, "it joins packed layers only beside packed experts",
     [](const Case& c) { return c.overview.has_empty_group && c.Is(Trait::kJoined); }},
    {kInVllm, kMisreads, "it reorders the rows of this layer, but not in all of these tensors",
     [](const Case& c) {
       return c.Is(Trait::kPermuted) &&
              (c.In("awq gptq gptq_v2") || !c.scheme().symmetric || c.IsInBlocks());
     }},
    {kInSglang, kMisreads, "it reorders the rows of this layer, but not in all of these tensors",
     [](const Case& c) { return c.Is(Trait::kPermuted) && !c.IsPerTensor(); }},
    {kInVllm, kRejects, "it builds this layer only in floats",
     [](const Case& c) { return c.Is(Trait::kFloatInVllm); }},
    {kInSglang, kMisreads, "it builds this layer only in floats",
     [](const Case& c) { return c.Is(Trait::kFloatInSglang); }},
    {kInServers, kRejects, "it fuses this layer with others, which must have the same scheme",
     [](const Case& c) { return c.DiffersFromFused(); }},

    // The scheme.
    {kInServers, kRejects, "it takes these codes only packed",
     [](const Case& c) { return c.form().in_bytes; }},
    {kInTransformers, kRejects, "it runs FP4 weights only in a model of bfloat16",
     [](const Case& c) {
       return c.InCompressed() && IsFp4(c.layer) && c.architecture().is_known() &&
              c.overview.dtype != DType::kBFloat16;
     }},
    {kInTransformers, kRejects, "in this layout it runs this architecture only in float32",
     [](const Case& c) {
       return c.InCompressed() && c.architecture().Has("recasts_buffer") &&
              c.overview.dtype != DType::kFloat32;
     }},
    {kInVllm, kRejects, "it takes no act-order layers",
     [](const Case& c) { return c.form().act_order; }},
    {kInTransformers, kRejects, "it takes act-order layers only in gptq",
     [](const Case& c) { return c.form().act_order && c.InCompressed(); }},
    {kInVllm, kRejects, "it takes zero points only in compressed_tensors and awq",
     [](const Case& c) { return !c.scheme().symmetric && c.In("gptq gptq_v2"); }},
    {kInServers, kRejects, "its kernels take zero points only with 4 bits",
     [](const Case& c) { return !c.scheme().symmetric && c.Is(Preset::kW8a16); }},
    {kInServers, kRejects, "it takes no static input scales with blocks",
     [](const Case& c) { return c.IsInBlocks() && c.form().static_input; }},
    {kInAll, kRejects, "it rounds inputs in groups of 128, which do not divide this layer's",
     [](const Case& c) {
       return ScalesInputsInSpans(c.scheme()) && !c.form().static_input &&
              c.form().k % kFp8BlockSize != 0;
     }},
    {kInTransformers, kMisreads, "it infers the size of blocks, wrongly if the last is short",
     [](const Case& c) { return c.HasShortBlocks() && c.In("fp8"); }},
    {kInVllm, kRejects, "it has other names than transformers for the scales of a whole tensor",
     [](const Case& c) {
       return c.HasTransformersScaleNames() && !c.architecture().Has("vllm_renames_scales");
     }},
    {kInSglang, kMisreads, "it has other names than transformers for the scales of a whole tensor",
     [](const Case& c) {
       return c.HasTransformersScaleNames() && c.architecture().is_known() &&
              !c.architecture().Has("sglang_renames_scales");
     }},
    {kInTransformers, kMisreads, "it has other names than the servers for the scales of a tensor",
     [](const Case& c) {
       return c.In("fp8") && c.IsPerTensor() && !c.HasTransformersScaleNames();
     }},

    // Experts.
    {kInTransformers, kMisreads,
     "it takes the experts of this architecture only stacked, and would load random ones",
     [](const Case& c) {
       return (c.IsExpert(ExpertLoading::kStacked) && !c.layer.is_stacked) ||
              (c.IsExpert(ExpertLoading::kSequential) && !c.InCompressed());
     }},
    {kInTransformers, kMisreads,
     "it may take the experts of an unknown architecture only stacked, and load random ones",
     [](const Case& c) {
       return c.layer.was_stacked &&
              (!c.architecture().is_known() || c.IsExpert(ExpertLoading::kLinear));
     }},
    {kInTransformers, kMisreads,
     "beside packed experts it drops the float tensors of this architecture that it joins or cuts",
     [](const Case& c) {
       return c.overview.packs_experts && c.IsExpert() && c.architecture().Has("converts_floats");
     }},
    {kInTransformers, kMisreads, "it takes no experts in this layout, and would load random ones",
     [](const Case& c) { return c.IsMerged() && c.In("awq gptq gptq_v2"); }},
    {kInTransformers, kMisreads, "it drops the tensor scales of NVFP4 experts",
     [](const Case& c) { return c.IsMerged() && IsNvfp4(c.scheme().preset); }},
    {kInTransformers, kMisreads, "it drops int8 experts",
     [](const Case& c) { return c.IsMerged() && c.Is(Preset::kW8a8); }},
    {kInTransformers, kRejects, "it takes the experts of this architecture only in floats",
     [](const Case& c) { return c.IsExpert() && c.architecture().Has("needs_float_experts"); }},
    {kInTransformers, kRejects, "it drops the zero points of experts",
     [](const Case& c) { return c.IsMerged() && !c.scheme().symmetric; }},
    {kInTransformers, kRejects, "it takes experts in blocks only in the layout fp8",
     [](const Case& c) { return c.IsMerged() && c.IsInBlocks() && c.InCompressed(); }},
    {kInTransformers, kMisreads, "it reads all experts by one scheme",
     [](const Case& c) { return c.IsMerged() && c.overview.has_mixed_experts; }},
    {kInServers, kUnknown, "its source shows no way to load these experts one by one",
     [](const Case& c) {
       return c.IsExpert(ExpertLoading::kStacked) && !c.architecture().Has("servers_split_stacks");
     }},
    {kInVllm, kRejects, "it takes these experts as mxfp4, or as symmetric w4a16 or w8a16",
     [](const Case& c) {
       return c.IsExpert() && c.architecture().Has("mxfp4_stacks") && !c.layer.is_stacked &&
              !(c.InCompressed() && IsWeightOnlyInteger(c.scheme().preset) && c.scheme().symmetric);
     }},
    {kInSglang, kMisreads, "it takes these experts only as mxfp4",
     [](const Case& c) {
       return c.IsExpert() && c.architecture().Has("mxfp4_stacks") && !c.layer.is_stacked;
     }},
    {kInServers, kRejects,
     "it takes fp8 experts per tensor with static input scales, or otherwise without them",
     [](const Case& c) {
       return c.IsExpert() && c.InCompressed() && c.Is(Preset::kFp8) &&
              c.IsPerTensor() != c.form().static_input;
     }},
    {kInVllm, kRejects, "it takes w8a8 experts only without static input scales",
     [](const Case& c) { return c.IsExpert() && c.Is(Preset::kW8a8) && c.form().static_input; }},
    {kInSglang, kRejects, "it has no CUDA kernel for w8a8 experts",
     [](const Case& c) { return c.IsExpert() && c.Is(Preset::kW8a8); }},
    {kInSglang, kMisreads, "it drops mxfp4 experts in compressed_tensors",
     [](const Case& c) { return c.IsExpert() && c.InCompressed() && IsMxfp4(c.scheme().preset); }},
    {kInSglang, kRejects, "it takes integer experts only if all other layers are integers too",
     [](const Case& c) {
       return c.IsExpert() && IsWeightOnlyInteger(c.scheme().preset) && c.overview.codes.size() > 1;
     }},
};

bool IsQuantizedExpert(const Layer& layer) { return layer.form && !ExpertsOf(layer.name).empty(); }

// The first objection with the worst outcome.
Trouble Apply(std::span<const Rule> rules, const Case& c, Loader loader) {
  Trouble worst;
  for (const Rule& rule : rules) {
    if ((rule.loaders & Bit(loader)) != 0 && rule.outcome > worst.outcome && rule.applies(c)) {
      worst = {.outcome = rule.outcome, .why = rule.why, .is_unread = rule.is_unread};
    }
  }
  return worst;
}

bool LacksArchitecture(Loader loader, const Architecture& architecture) {
  return loader != Loader::kTransformers && architecture.is_known() &&
         !architecture.Has(Name(loader));
}

Verdict VerdictOf(const Offer& offer, Loader loader) {
  const std::vector<Trouble> troubles = FindTroubles(offer, loader);
  if (!troubles.empty()) {
    const Trouble& worst = *std::ranges::max_element(troubles, {}, &Trouble::outcome);
    return {loader, worst.outcome,
            absl::StrCat(worst.why, " (", Quoted(offer.layers[worst.layer].name), ")"),
            loader == Loader::kTransformers && (worst.is_unread || worst.outcome == kMisreads)};
  }
  if (!offer.architecture->is_known()) {
    return {loader, kUnknown, "quantd does not know the architecture"};
  }
  if (loader == Loader::kTransformers && offer.architecture->Has("newer")) {
    return {loader, kUnknown, "only later versions have the architecture"};
  }
  if (LacksArchitecture(loader, *offer.architecture)) {
    return {loader, kUnknown, "it does not list the architecture"};
  }
  return {loader};
}

// The loaders that would accept the checkpoint as it is.
std::string OtherLoaders(const std::vector<Verdict>& verdicts, const Architecture& architecture) {
  std::vector<std::string> flags;
  for (const Verdict& verdict : verdicts) {
    if (verdict.outcome <= kUnknown && !LacksArchitecture(verdict.loader, architecture)) {
      flags.push_back(absl::StrCat("--for ", Name(verdict.loader)));
    }
  }
  flags.emplace_back("--for quantd");
  return absl::StrJoin(flags, " or ");
}

}  // namespace

std::string_view Name(Loader loader) {
  constexpr std::string_view kNames[] = {"transformers", "vllm", "sglang", "quantd"};
  return kNames[static_cast<int>(loader)];
}

std::string Title(Loader loader) {
  constexpr std::string_view kTitles[] = {"transformers", "vLLM", "SGLang", "quantd"};
  return absl::StrCat(kTitles[static_cast<int>(loader)], " ", LoaderVersion(Name(loader)));
}

std::string_view Name(Outcome outcome) {
  constexpr std::string_view kNames[] = {"loads", "unknown", "rejects", "misreads"};
  return kNames[static_cast<int>(outcome)];
}

bool UsesTransformersScaleNames(std::string_view layout, std::optional<Loader> loader) {
  return layout == "fp8" && loader.value_or(Loader::kTransformers) == Loader::kTransformers;
}

bool StacksExperts(std::string_view layout, const Architecture& architecture) {
  return layout == "mxfp4" && architecture.Has("mxfp4_stacks");
}

bool NeedsFloatExpertsStacked(const Offer& offer) {
  const auto expert = std::ranges::find_if(offer.layers, IsQuantizedExpert);
  return offer.layout == "compressed_tensors" &&
         offer.architecture->expert_loading() == ExpertLoading::kMerged &&
         expert != offer.layers.end() && expert->form->scheme.preset != Preset::kFp8;
}

bool NeedsEmptyFp8Group(const Offer& offer) {
  const auto is_packed = [](const Layer& layer) {
    return layer.form && layer.form->scheme.preset != Preset::kFp8;
  };
  const Architecture& architecture = *offer.architecture;
  const auto is_converted = [&](const Layer& layer) {
    if (architecture.Is(Trait::kCut, layer.name)) return true;
    if (layer.form || layer.is_stacked || architecture.RoleOf(layer.name) != Role::kLinear)
      return false;
    return (!ExpertsOf(layer.name).empty() &&
            architecture.expert_loading() == ExpertLoading::kMerged) ||
           architecture.Is(Trait::kJoined, layer.name) ||
           architecture.Is(Trait::kReshaped, layer.name);
  };
  return offer.layout == "compressed_tensors" && !architecture.model_type().empty() &&
         std::ranges::any_of(offer.layers, is_packed) &&
         std::ranges::none_of(offer.layers, IsQuantizedExpert) &&
         (architecture.Has("converts_floats") || std::ranges::any_of(offer.layers, is_converted));
}

std::optional<DType> DTypeForTransformers(const Offer& offer) {
  const Architecture& architecture = *offer.architecture;
  if (offer.layout != "compressed_tensors" || !architecture.is_known() ||
      offer.loader.value_or(Loader::kTransformers) != Loader::kTransformers) {
    return std::nullopt;
  }
  std::optional<DType> needed;
  if (architecture.Has("recasts_buffer")) {
    needed = DType::kFloat32;
  } else if (std::ranges::any_of(offer.layers, IsFp4)) {
    needed = DType::kBFloat16;
  }
  return needed == architecture.dtype() ? std::nullopt : needed;
}

std::vector<Trouble> FindTroubles(const Offer& offer, Loader loader) {
  const Architecture& architecture = *offer.architecture;
  if (architecture.model_type().empty() || LacksArchitecture(loader, architecture)) return {};
  const Overview overview(offer);
  std::vector<Trouble> troubles;
  for (size_t i = 0; i < offer.layers.size(); ++i) {
    const Layer& layer = offer.layers[i];
    const Case c{offer, overview, layer, architecture.RoleOf(layer.name)};
    Trouble trouble =
        Apply(layer.form ? std::span<const Rule>(kLayoutRules) : kFloatRules, c, loader);
    if (layer.form && trouble.outcome == kLoads) trouble = Apply(kQuantizedRules, c, loader);
    trouble.layer = i;
    if (trouble.outcome != kLoads) troubles.push_back(trouble);
  }
  return troubles;
}

absl::StatusOr<std::vector<Verdict>> Judge(const Offer& offer) {
  std::vector<Verdict> verdicts;
  for (const Loader loader : kOtherLoaders) verdicts.push_back(VerdictOf(offer, loader));
  for (Verdict& verdict : verdicts) {
    const bool is_named = offer.loader == verdict.loader;
    if (is_named ? verdict.outcome >= kRejects : verdict.outcome == kMisreads && !offer.loader) {
      return absl::FailedPreconditionError(absl::StrCat(
          Title(verdict.loader),
          verdict.outcome == kRejects ? " would reject the result: "
                                      : " would misread the result without an error: ",
          verdict.why, ". Choose another scheme or layout, or write it for one loader with ",
          OtherLoaders(verdicts, *offer.architecture),
          !offer.loader && verdict.why.starts_with(kFloatRules[0].why)
              ? "; --for transformers stacks them"
              : ""));
    }
  }
  for (Verdict& verdict : verdicts) {
    if (verdict.needs_stopping) verdict.outcome = kRejects;
  }
  return verdicts;
}

}  // namespace quantd::checkpoint
