#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "client/checkpoint/config.h"
#include "client/checkpoint/work.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using Names = std::vector<std::string>;

// Layers that a config can describe in the same words.
struct Group {
  Form form;
  Names layers;
};

struct Model {
  std::vector<Group> groups;
  Names ignored;  // The linear layers that stay in floats.
};

std::string RegexOf(std::string_view text) {
  std::string regex;
  for (const char c : text) {
    if (absl::ascii_ispunct(c) && c != '_') regex += '\\';
    regex += c;
  }
  return regex;
}

std::vector<Group> GroupLayers(const Work& work) {
  int64_t usual_size = work.group_size;
  for (const Row& row : work.rows) {
    if (row.form && usual_size <= 0 && row.form->scheme.grouped()) {
      usual_size = row.form->scheme.group_size;
    }
  }
  std::vector<Group> groups;
  for (const Row& row : work.rows) {
    if (!row.form) continue;
    Form form = *row.form;
    // A layer of a single group counts as per channel, and has the same tensors either way.
    const bool is_one_group =
        form.k == usual_size || (form.k < usual_size && work.layout.starts_with("gptq"));
    if (form.scheme.group_size == kPerChannel && form.scheme.preset != Preset::kFp8 &&
        is_one_group) {
      form.scheme.group_size = static_cast<int>(usual_size);
    }
    auto group = std::ranges::find_if(
        groups, [&](const Group& other) { return Describe(other.form) == Describe(form); });
    if (group == groups.end()) group = groups.insert(group, {form});
    group->layers.emplace_back(SplitName(row.name).first);
  }
  return groups;
}

Names IgnoredLayers(const Work& work, const Architecture& architecture) {
  Names ignored;
  std::set<std::string> seen;
  for (const Row& row : work.rows) {
    const auto [layer, part] = SplitName(row.name);
    const std::string_view role = RoleOf(layer);
    const bool is_linear = part == "weight" && row.shape.size() == 2 && role != kEmbeddingRole;
    const bool is_experts = part.ends_with("_proj") && row.shape.size() == 3;
    if ((is_linear || is_experts) && seen.emplace(layer).second && !row.form) {
      ignored.emplace_back(layer);
    }
  }
  // vLLM makes one module of a block's experts, and looks for its name.
  std::map<std::string, bool> all_stay;
  for (const Row& row : work.rows) {
    constexpr std::string_view kExperts = ".experts";
    const size_t at = row.name.find(absl::StrCat(kExperts, "."));
    if (at == std::string::npos) continue;
    all_stay.try_emplace(row.name.substr(0, at + kExperts.size()), true).first->second &= !row.form;
  }
  for (const auto& [experts, stay] : all_stay) {
    if (stay && !seen.contains(experts)) ignored.push_back(experts);
  }
  for (const std::string& head : ImpliedHeads(architecture)) {
    if (!seen.contains(head)) ignored.push_back(head);
  }
  return ignored;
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
  if (scheme.preset == Preset::kMxfp4) json["scale_dtype"] = "torch.uint8";
  return json;
}

Json CompressedInputs(const Form& form) {
  if (ActivationTypeOf(form.scheme.preset) == ActivationType::kFloat) return nullptr;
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

const char* CompressedFormat(Preset preset) {
  if (IsNvfp4(preset)) return "nvfp4-pack-quantized";
  if (preset == Preset::kMxfp4) return "mxfp4-pack-quantized";
  if (preset == Preset::kFp8) return "float-quantized";
  return preset == Preset::kW8a8 ? "int-quantized" : "pack-quantized";
}

// transformers renames the layers of some models as it loads them, and fuses experts.
Names CompressedIgnores(const Model& model) {
  std::set<std::string_view> quantized_towers;
  for (const Group& group : model.groups) {
    for (const std::string& layer : group.layers) quantized_towers.insert(TowerOf(layer));
  }
  Names names = model.ignored;
  std::set<std::string> patterns;
  for (const std::string& layer : model.ignored) {
    const std::string_view tower = TowerOf(layer);
    if (!tower.empty() && !quantized_towers.contains(tower)) {
      patterns.insert(absl::StrCat("re:(.*\\.)?", tower, "\\..*"));
    } else if (layer.ends_with("experts")) {
      patterns.insert(absl::StrCat("re:", RegexOf(layer), "\\..*"));
    }
  }
  names.insert(names.end(), patterns.begin(), patterns.end());
  return names;
}

Json CompressedTensorsConfig(const Model& model, Names& notes) {
  Json groups = Json::object();
  std::set<std::string> formats;
  for (const auto& [form, layers] : model.groups) {
    Names targets = layers;
    if (model.groups.size() == 1) {
      std::erase_if(targets, [](const auto& layer) { return RoleOf(layer) != kEmbeddingRole; });
      targets.insert(targets.begin(), "Linear");
    }
    // vLLM takes the output head for no Linear.
    if (model.groups.size() == 1 && std::ranges::count(layers, "lm_head") > 0) {
      targets.emplace_back("lm_head");
    }
    const std::string name = absl::StrCat("group_", groups.size());
    groups[name] = {{"targets", targets},
                    {"weights", CompressedWeights(form)},
                    {"input_activations", CompressedInputs(form)},
                    {"format", *formats.insert(CompressedFormat(form.scheme.preset)).first}};
  }
  if (std::ranges::any_of(model.groups, [](const Group& group) { return group.form.act_order; })) {
    notes.emplace_back(
        "compressed-tensors 0.20 no longer loads act-order layers; GPTQModel does, in the layout "
        "gptq");
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
          {"quantization_status", "compressed"},
          {"config_groups", groups},
          {"ignore", CompressedIgnores(model)}};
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
               {"lm_head", has_head}};
  for (const std::string& layer : model.ignored) {
    if (layer != "lm_head")
      AddMember(json["dynamic"], "-:^" + RegexOf(layer) + "$", Json::object());
  }
  return json;
}

Json Fp8Config(const Model& model, const Form& form) {
  Json json = {{"quant_method", "fp8"},
               {"fmt", "e4m3"},
               {"activation_scheme", form.static_input ? "static" : "dynamic"},
               {"ignored_layers", model.ignored},
               {"modules_to_not_convert", model.ignored}};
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
  if (layout == "compressed_tensors") return CompressedTensorsConfig(model, files.notes);
  constexpr std::string_view kGptqLayouts[] = {"gptq", "gptq_v2", "marlin", "marlin_24"};
  const bool is_gptq = std::ranges::count(kGptqLayouts, layout) > 0;
  if (!is_gptq && layout != "awq" && layout != "fp8" && layout != "modelopt" && layout != "qqq") {
    files.notes.push_back(absl::StrCat("no other loader has a config for the layout ", layout,
                                       ", so only quantd reads this folder"));
    return Json{{"quant_method", "quantd"}, {"layout", layout}};
  }
  ABSL_ASSIGN_OR_RETURN(const Form form, CommonForm(model, layout));
  if (is_gptq) {
    if (form.act_order || !form.scheme.symmetric) {
      files.notes.emplace_back(
          form.act_order ? "vLLM 0.35 no longer loads act-order layers, though GPTQModel does"
                         : "vLLM takes zero points in compressed_tensors, but not in this layout");
    }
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
    json.update(
        {{"zero_point", true}, {"version", "gemm"}, {"modules_to_not_convert", model.ignored}});
  }
  return json;
}

}  // namespace

absl::StatusOr<ConfigFiles> MakeConfigFiles(const Checkpoint& source, const Work& work) {
  ConfigFiles files;
  Json config = source.config();
  config.erase("quantization_config");
  config.erase("compression_config");
  if (Member(config, "text_config").is_object()) config["text_config"].erase("quantization_config");
  if (!work.layout.empty()) {
    const Model model{GroupLayers(work), IgnoredLayers(work, source.architecture())};
    ABSL_ASSIGN_OR_RETURN(config["quantization_config"],
                          QuantizationConfig(model, work.layout, files));
  }
  files.texts["config.json"] = JsonText(config);
  return files;
}

}  // namespace quantd::checkpoint
