#include <algorithm>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "client/checkpoint/config.h"
#include "client/checkpoint/names.h"
#include "client/checkpoint/targets.h"
#include "client/checkpoint/work.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using Names = std::vector<std::string>;

// Layers that have the same settings in a config.
struct Group {
  Form form;
  Names layers;
};

struct Model {
  const Architecture& architecture;
  bool needs_empty_group = false;
  std::vector<Group> groups;
  Names floats;   // The layers that stay, embeddings too. Experts that all stay have one name.
  Names ignored;  // Those of them that a loader could take for linear layers.
  std::set<std::string> expert_parts;
};

// A value of `transformers_weights` that starts so names no file, so transformers stops at it.
constexpr std::string_view kStopPrefix = "none, says quantd: ";

std::vector<Group> GroupLayers(const std::vector<Layer>& layers) {
  std::vector<Group> groups;
  for (const Layer& layer : layers) {
    if (!layer.form) continue;
    const Form& form = *layer.form;
    auto group = std::ranges::find_if(
        groups, [&](const Group& other) { return Describe(other.form) == Describe(form); });
    if (group == groups.end()) group = groups.insert(group, {form});
    group->layers.push_back(layer.name);
  }
  return groups;
}

// Loaders make one module of a block's experts, and look for its name.
void JoinExperts(Model& model) {
  std::vector<Names*> lists = {&model.floats};
  for (Group& group : model.groups) lists.push_back(&group.layers);
  std::map<std::string, std::set<const Names*>, std::less<>> places;
  for (const Names* list : lists) {
    for (const std::string& layer : *list) places[std::string(ExpertsOf(layer))].insert(list);
  }
  for (Names* list : lists) {
    Names joined;
    std::set<std::string_view> seen;
    for (const std::string& layer : *list) {
      const std::string_view experts = ExpertsOf(layer);
      if (experts.empty() || places.find(experts)->second.size() > 1) {
        joined.push_back(layer);
      } else if (seen.insert(experts).second) {
        joined.emplace_back(experts);
      }
    }
    *list = std::move(joined);
  }
}

Model ModelOf(const Offer& offer) {
  const Architecture& architecture = *offer.architecture;
  const std::vector<Layer>& layers = offer.layers;
  Model model{architecture, NeedsEmptyFp8Group(offer), GroupLayers(layers)};
  std::set<std::string> present;
  for (const Layer& layer : layers) {
    if (!layer.form) model.floats.push_back(layer.name);
    if (!ExpertsOf(layer.name).empty()) model.expert_parts.emplace(SplitName(layer.name).second);
    present.insert(architecture.Unwrapped(layer.name));
  }
  for (const std::string& head : architecture.ImpliedHeads()) {
    if (present.insert(head).second) model.floats.push_back(head);
  }
  JoinExperts(model);
  for (const std::string& layer : model.floats) {
    if (architecture.RoleOf(layer) != Role::kEmbedding) model.ignored.push_back(layer);
  }
  return model;
}

// How the name of one of transformers' modules ends, told apart from any like it in a tower.
std::string EndingOf(const std::string& module, const Architecture& architecture) {
  const bool is_held =
      !architecture.towers().empty() && architecture.RoleOf(module) == Role::kLinear;
  return is_held ? TensorName("language_model", module) : module;
}

// For the configs that can only say what stays: the ignored layers under transformers' names too.
Names IgnoredUnderAllNames(const Model& model) {
  Names names = model.ignored;
  for (const std::string& layer : model.ignored) {
    for (const std::string& module : model.architecture.ModuleNames(layer)) {
      const std::string ending = EndingOf(module, model.architecture);
      if (module != model.architecture.Unwrapped(layer)) names.push_back(module);
      if (ending != module && !layer.ends_with(ending)) names.push_back(ending);
    }
  }
  return names;
}

Json CompressedWeights(const Form& form) {
  const Scheme& scheme = form.scheme;
  const CodeType codes = CodeTypeOf(scheme.preset);
  const bool is_block = scheme.preset == Preset::kFp8 && scheme.grouped();
  Json json = {{"num_bits", CodeBits(scheme.preset)},
               {"type", codes == CodeType::kE2m1 || codes == CodeType::kE4m3 ? "float" : "int"},
               {"symmetric", scheme.symmetric},
               {"strategy", IsNvfp4(scheme.preset)             ? "tensor_group"
                            : is_block                         ? "block"
                            : scheme.grouped()                 ? "group"
                            : scheme.group_size == kPerChannel ? "channel"
                                                               : "tensor"},
               {"dynamic", false}};
  if (is_block) json["block_structure"] = {kFp8BlockSize, kFp8BlockSize};
  if (scheme.grouped() && !is_block) json["group_size"] = scheme.group_size;
  if (form.act_order) json["actorder"] = "group";
  if (IsNvfp4(scheme.preset)) json["scale_dtype"] = "torch.float8_e4m3fn";
  if (IsMxfp4(scheme.preset)) json["scale_dtype"] = "torch.uint8";
  return json;
}

Json CompressedInputs(const Form& form) {
  if (form.has_float_inputs || ActivationTypeOf(form.scheme.preset) == ActivationType::kFloat)
    return nullptr;
  if (form.scheme.preset == Preset::kMxfp4afp8) {
    const int size = form.scheme.input_group_size;
    return CompressedInputs({.scheme = {Preset::kFp8, size == 0 ? kPerChannel : size}});
  }
  Json json = CompressedWeights(form);
  if (form.scheme.preset == Preset::kNvfp4) {
    json["dynamic"] = "local";
    return json;
  }
  json.erase("block_structure");
  json["dynamic"] = !form.static_input;
  json["strategy"] = form.static_input ? "tensor" : form.scheme.grouped() ? "group" : "token";
  if (json["strategy"] == "group") json["group_size"] = kFp8BlockSize;
  return json;
}

const char* CompressedFormat(const Form& form) {
  const Preset preset = form.scheme.preset;
  if (IsNvfp4(preset)) return "nvfp4-pack-quantized";
  if (IsMxfp4(preset)) return "mxfp4-pack-quantized";
  if (preset == Preset::kFp8) return "float-quantized";
  return form.names_codes_weight() ? "int-quantized" : "pack-quantized";
}

// Those that stay whole. transformers may have renamed all that is in them.
Names FloatTowers(const Model& model) {
  const Architecture& architecture = model.architecture;
  std::set<std::string> towers;
  for (const std::string& layer : model.floats) towers.insert(architecture.TowerOf(layer));
  towers.erase("");
  const bool has_any = !towers.empty();
  bool has_quantized = false;
  for (const Group& group : model.groups) {
    for (const std::string& layer : group.layers) {
      has_quantized |= !architecture.TowerOf(layer).empty();
      towers.erase(architecture.TowerOf(layer));
    }
  }
  if (has_any && !has_quantized) {
    towers.insert(architecture.towers().begin(), architecture.towers().end());
  }
  return {towers.begin(), towers.end()};
}

// The targets alone tell transformers and vLLM what is quantized. SGLang wants every other linear
// layer to be ignored, and finds it by its name unless it has renamed or fused that.
Names CompressedIgnores(const Model& model, const Names& float_targets) {
  Names names = model.ignored;
  const Names towers = FloatTowers(model);
  const auto is_joined = [&](const std::string& layer) {
    return layer.ends_with("experts") || !model.architecture.FusedNames(layer).empty();
  };
  if (!towers.empty() || std::ranges::any_of(model.ignored, is_joined)) {
    std::ranges::copy_if(float_targets, std::back_inserter(names),
                         [](const std::string& target) { return target.starts_with("re:"); });
  }
  for (const std::string& tower : towers) names.push_back(TowerTarget(tower, model.architecture));
  return names;
}

// transformers expands the weights at the first call of the whole model, which is too late for a
// `generate` that starts with a part of it. With `dequantize` it does so as it loads them. 5.27
// then needs no target to match, and finds each `weight`, but it reads all layers by one scheme,
// and confuses those with "weight" in their names.
bool NeedsExpandingOnLoad(const Model& model) {
  const Architecture& architecture = model.architecture;
  if (model.groups.size() != 1 || architecture.model_type().empty()) return false;
  const auto& [form, layers] = model.groups.front();
  const auto confuses = [](const std::string& layer) { return absl::StrContains(layer, "weight"); };
  const auto lacks_weight = [&](const std::string& layer) {
    return !form.names_codes_weight() && architecture.Is(Trait::kInitialized, layer);
  };
  return std::ranges::none_of(layers, confuses) &&
         (!architecture.is_known() || architecture.Has("generates_in_parts") ||
          std::ranges::any_of(layers, lacks_weight));
}

Json CompressedTensorsConfig(const Model& model, ConfigFiles& files) {
  std::vector<Names> lists;
  lists.reserve(model.groups.size() + 1);
  for (const Group& group : model.groups) lists.push_back(group.layers);
  lists.push_back(model.floats);
  const std::vector<Names> targets = TargetsOf(lists, model.expert_parts, model.architecture);
  Json groups = Json::object();
  std::set<std::string> formats;
  for (size_t i = 0; i < model.groups.size(); ++i) {
    const Form& form = model.groups[i].form;
    groups[absl::StrCat("group_", i)] = {{"targets", targets[i]},
                                         {"weights", CompressedWeights(form)},
                                         {"input_activations", CompressedInputs(form)},
                                         {"format", *formats.insert(CompressedFormat(form)).first}};
  }
  if (model.needs_empty_group) {
    const Form fp8{.scheme = {Preset::kFp8}};
    groups["floats_keep_their_names"] = {{"targets", Names{"re:no_experts_are_quantized$"}},
                                         {"weights", CompressedWeights(fp8)},
                                         {"input_activations", CompressedInputs(fp8)},
                                         {"format", CompressedFormat(fp8)}};
  }
  Json json = {{"quant_method", "compressed-tensors"},
               {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
               {"quantization_status", "compressed"},
               {"config_groups", groups},
               {"ignore", CompressedIgnores(model, targets.back())}};
  if (NeedsExpandingOnLoad(model)) {
    json["dequantize"] = true;
  } else if (model.architecture.Has("generates_in_parts")) {
    files.notes.emplace_back(
        "in transformers, `generate` may fail until the weights are expanded; call the whole model "
        "once before it");
  }
  if (model.architecture.Has("dispatch_breaks_generate")) {
    files.notes.emplace_back(
        "in transformers, compressed-tensors 0.20 makes `generate` fail for this architecture; "
        "call compressed_tensors.offload.remove_dispatch(model) before it");
  }
  return json;
}

// What the other configs say of all layers at once.
absl::StatusOr<Form> CommonForm(const Model& model, std::string_view layout) {
  const Group& first = model.groups.front();
  Form common = first.form;
  for (const auto& [form, layers] : model.groups) {
    if (form.scheme.preset != common.scheme.preset ||
        form.scheme.group_size != common.scheme.group_size ||
        form.static_input != common.static_input) {
      return InvalidArgument("a config of the layout ", layout,
                             " has one scheme for all layers, but ", Quoted(first.layers[0]),
                             " is ", Describe(first.form), " and ", Quoted(layers[0]), " is ",
                             Describe(form), "; use compressed_tensors");
    }
    common.scheme.symmetric &= form.scheme.symmetric;
    common.act_order |= form.act_order;
  }
  return common;
}

// transformers takes the layers whose names end so, and without the list every one in some blocks.
// vLLM takes those whose names hold one of these.
Names GptqModules(const Model& model) {
  const Architecture& architecture = model.architecture;
  Names names;
  for (const Group& group : model.groups) {
    for (const std::string& layer : group.layers) {
      names.push_back(layer);
      const std::string module = EndingOf(architecture.ModuleName(layer), architecture);
      if (module != layer && !SplitName(module).first.empty()) names.push_back(module);
    }
  }
  return names;
}

Json GptqConfig(const Model& model, const Form& form, std::string_view layout) {
  const bool has_head = std::ranges::any_of(model.groups, [](const Group& group) {
    return std::ranges::count(group.layers, "lm_head") > 0;
  });
  Json json = {{"quant_method", "gptq"},
               {"bits", CodeBits(form.scheme.preset)},
               {"group_size", form.scheme.group_size},
               {"sym", form.scheme.symmetric},
               {"desc_act", form.act_order},
               {"checkpoint_format", layout},
               {"lm_head", has_head},
               {"block_name_to_quantize", ""},
               {"modules_in_block_to_quantize", Json::array({GptqModules(model)})}};
  for (const std::string& layer : model.ignored) {
    const char* below = layer.ends_with("experts") ? R"((\..*)?)" : "";
    if (layer != "lm_head")
      AddMember(json["dynamic"], "-:^" + RegexOf(layer) + below + "$", Json::object());
  }
  return json;
}

Json Fp8Config(const Model& model, const Form& form) {
  Json json = {{"quant_method", "fp8"},
               {"fmt", "e4m3"},
               {"activation_scheme", form.static_input ? "static" : "dynamic"},
               {"ignored_layers", model.ignored},
               {"modules_to_not_convert", IgnoredUnderAllNames(model)}};
  if (form.scheme.grouped()) json["weight_block_size"] = {kFp8BlockSize, kFp8BlockSize};
  return json;
}

absl::StatusOr<Json> ModelOptConfig(const Model& model, const Form& form, ConfigFiles& files) {
  const Preset preset = form.scheme.preset;
  if (preset != Preset::kNvfp4a16 && !form.static_input) {
    return InvalidArgument("the layout modelopt needs a static input scale for ", Name(preset),
                           ", and the layers have none; use compressed_tensors");
  }
  const char* algorithm = preset == Preset::kFp8     ? "FP8"
                          : preset == Preset::kNvfp4 ? "NVFP4"
                                                     : "W4A16_NVFP4";
  Json details = {{"quant_algo", algorithm},
                  {"kv_cache_quant_algo", nullptr},
                  {"exclude_modules", model.ignored}};
  Json numbers = {{"dynamic", false}, {"num_bits", CodeBits(preset)}, {"type", "float"}};
  if (IsNvfp4(preset)) details["group_size"] = numbers["group_size"] = kNvfp4GroupSize;
  Json group = {{"weights", numbers}, {"targets", Names{"Linear"}}};
  if (form.static_input) group["input_activations"] = numbers;
  // Loaders know the format by the name of its producer.
  const Json producer = {{"name", "modelopt"}, {"version", "quantd"}};
  files.texts["hf_quant_config.json"] =
      JsonText({{"producer", producer}, {"quantization", details}});
  Json json = {{"quant_method", "modelopt"},
               {"quant_algo", algorithm},
               {"ignore", model.ignored},
               {"producer", producer}};
  json["config_groups"]["group_0"] = group;
  if (IsNvfp4(preset)) json["group_size"] = kNvfp4GroupSize;
  return json;
}

absl::StatusOr<Json> QuantizationConfig(const Model& model, const std::string& layout,
                                        ConfigFiles& files) {
  if (layout == "compressed_tensors") return CompressedTensorsConfig(model, files);
  if (StacksExperts(layout, model.architecture)) {
    return Json{{"quant_method", "mxfp4"}, {"modules_to_not_convert", model.floats}};
  }
  constexpr std::string_view kGptqLayouts[] = {"gptq", "gptq_v2", "marlin", "marlin_24"};
  const bool is_gptq = std::ranges::count(kGptqLayouts, layout) > 0;
  if (!is_gptq && layout != "awq" && layout != "fp8" && layout != "modelopt" && layout != "qqq") {
    files.notes.push_back(absl::StrCat("no other loader has a config for the layout ", layout,
                                       ", so only quantd reads this folder"));
    return Json{{"quant_method", "quantd"}, {"layout", layout}};
  }
  ABSL_ASSIGN_OR_RETURN(const Form form, CommonForm(model, layout));
  if (is_gptq) {
    Json json = GptqConfig(model, form, layout);
    files.texts["quantize_config.json"] = JsonText(json);
    return json;
  }
  if (layout == "modelopt") return ModelOptConfig(model, form, files);
  if (layout == "fp8") return Fp8Config(model, form);
  Json json = {{"quant_method", layout}, {"bits", 4}, {"group_size", form.scheme.group_size}};
  if (layout == "qqq") {
    json["wbits"] = 4;
  } else {
    json.update({{"zero_point", true},
                 {"version", "gemm"},
                 {"modules_to_not_convert", IgnoredUnderAllNames(model)}});
  }
  return json;
}

void EraseQuantization(Json& config) {
  for (const char* key : {"quantization_config", "compression_config"}) config.erase(key);
  if (Member(config, "quantization").is_object()) config.erase("quantization");
  if (Word(config, "transformers_weights").starts_with(kStopPrefix)) {
    config.erase("transformers_weights");
  }
  for (const char* key : kInnerConfigKeys) {
    if (Member(config, key).is_object()) EraseQuantization(config[key]);
  }
}

void DeclareDType(DType dtype, Json& config) {
  Json former = {{"dtype", Member(config, "dtype")}};
  if (config.contains("torch_dtype")) former["torch_dtype"] = config["torch_dtype"];
  for (const auto& [key, value] : former.items()) config[key] = Name(dtype);
  config[kFormerSettingsKey] = former;
}

}  // namespace

absl::StatusOr<ConfigFiles> MakeConfigFiles(const Checkpoint& source, const Work& work) {
  ConfigFiles files;
  Json config = source.config();
  EraseQuantization(config);
  const Offer offer = work.MakeOffer(source);
  if (!work.layout.empty()) {
    ABSL_ASSIGN_OR_RETURN(config["quantization_config"],
                          QuantizationConfig(ModelOf(offer), work.layout, files));
  }
  if (work.scales_cache) {
    config["quantization_config"]["kv_cache_scheme"] =
        CompressedWeights({.scheme = {Preset::kFp8, kPerTensor}});
  }
  if (const std::optional<DType> dtype = DTypeForTransformers(offer)) {
    DeclareDType(*dtype, config);
    files.notes.push_back(absl::StrCat("transformers needs ", Name(*dtype),
                                       " for this checkpoint, so config.json now has that dtype"));
  }
  for (const Verdict& verdict : work.verdicts) {
    if (!verdict.needs_stopping) continue;
    config["transformers_weights"] = absl::StrCat(kStopPrefix, Title(verdict.loader),
                                                  " would misread them, since ", verdict.why);
  }
  files.texts["config.json"] = JsonText(config);
  return files;
}

}  // namespace quantd::checkpoint
