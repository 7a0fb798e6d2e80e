#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>

#include "client/checkpoint/config.h"
#include "client/checkpoint/names.h"
#include "formats/scheme.h"
#include "formats/status.h"
#include "re2/re2.h"

namespace quantd::checkpoint {
namespace {

absl::Status Unsupported(const Json& object, std::string_view key, std::string_view supported) {
  const Json& value = Member(object, key);
  return InvalidArgument(key, " is ",
                         Quoted(value.is_string() ? value.get<std::string>() : value.dump()),
                         ", but quantd reads ", supported);
}

bool IsSet(const Json& value) { return !value.empty() && value != false; }

absl::Status CheckBlocks(const Json& object, std::string_view key) {
  const Json& blocks = Member(object, key);
  if (blocks.is_null() || blocks == Json{kFp8BlockSize, kFp8BlockSize} || blocks == "128x128") {
    return absl::OkStatus();
  }
  return Unsupported(object, key, "only blocks of [128, 128]");
}

absl::Status CheckBits(const Json& object, std::string_view key) {
  const Json& bits = Member(object, key);
  if (bits.is_null() || bits == 4 || bits == 8) return absl::OkStatus();
  return Unsupported(object, key, "only 4 or 8");
}

// `layers` has the settings of those that differ from the rest. With 16 bits they stay in floats.
absl::Status CheckBitsOfEach(const Json& config, std::string_view layers) {
  for (const Json& layer : Member(config, layers)) {
    if (const Json& bits = Member(layer, "bits"); bits == 16 || bits == 32) continue;
    ABSL_RETURN_IF_ERROR(
        Prefixed(absl::StrCat("for a layer in ", layers, ", "), CheckBits(layer, "bits")));
  }
  return CheckBits(config, "bits");
}

absl::StatusOr<Declared> ReadAwq(const Json& config) {
  for (const char* key : {"version", "format"}) {
    const std::string version = Word(config, key);
    if (!version.empty() && version != "gemm") return Unsupported(config, key, "only AWQ's gemm");
  }
  if (Member(config, "zero_point") == false) return Unsupported(config, "zero_point", "only true");
  return Declared{.layout = "awq"};
}

absl::StatusOr<Declared> ReadGptq(const Json& config) {
  ABSL_RETURN_IF_ERROR(CheckBitsOfEach(config, "dynamic"));
  const char* key = Word(config, "checkpoint_format").empty() ? "format" : "checkpoint_format";
  Declared declared{.layout = Word(config, key)};
  declared.act_order = Member(config, "desc_act") == true;
  if (Member(config, "is_marlin_format") == true) declared.layout = "marlin";
  if (declared.layout.empty()) declared.layout = "gptq";
  constexpr std::string_view kLayouts[] = {"gptq", "gptq_v2", "marlin", "marlin_24", "qqq"};
  if (std::ranges::count(kLayouts, declared.layout) == 0) {
    return Unsupported(config, key, "gptq, gptq_v2, marlin, marlin_24 and qqq");
  }
  // `dynamic` may give some layers another.
  const Json& size = Member(config, "group_size");
  if (size.is_number_integer() && !IsSet(Member(config, "dynamic")) &&
      declared.layout.starts_with("gptq")) {
    declared.group_size = size.get<int64_t>();
  }
  return declared;
}

// Intel's. It keeps the tensors of other formats, with bits and groups that may differ by layer.
absl::StatusOr<Declared> ReadAutoRound(const Json& config) {
  const std::string packing = Word(config, "packing_format");
  if (IsOneOf(packing, "auto_round:llm_compressor auto_round:fp8")) return Declared{};
  if (const std::string type = Word(config, "data_type"); !type.empty() && type != "int") {
    return Unsupported(config, "data_type", "only int in AutoRound's own packing");
  }
  ABSL_RETURN_IF_ERROR(CheckBitsOfEach(config, "extra_config"));
  if (packing.empty() || IsOneOf(packing, "auto_round:auto_gptq auto_round:auto_awq")) {
    return Declared{.layout = "gptq", .has_awq = true};
  }
  if (IsOneOf(packing, "auto_round auto_round:gptqmodel")) return Declared{.layout = "gptq_v2"};
  return Unsupported(config, "packing_format", "AutoRound's GPTQ, AWQ, FP8 and llm_compressor");
}

absl::Status CheckAlgorithm(const Json& object) {
  if (IsOneOf(Word(object, "quant_algo"),
              "nvfp4 w4a16_nvfp4 fp8 w8a16_fp8 fp8_per_channel_per_token fp8_pb_wo")) {
    return absl::OkStatus();
  }
  return Unsupported(object, "quant_algo", "ModelOpt's NVFP4 and FP8, and mixtures of them");
}

absl::StatusOr<Declared> ReadModelOpt(const Json& config) {
  if (Word(config, "quant_algo") != "mixed_precision") {
    ABSL_RETURN_IF_ERROR(CheckAlgorithm(config));
  }
  for (const Json& layer : Member(config, "quantized_layers")) {
    ABSL_RETURN_IF_ERROR(CheckAlgorithm(layer));
  }
  return Declared{.layout = "modelopt"};
}

bool HasMxfp4Weights(const Json& group) {
  const Json& weights = Member(group, "weights");
  return Word(weights, "type") == "float" && Member(weights, "num_bits") == 4 &&
         Member(weights, "group_size") == kMxfp4GroupSize;
}

// Scheme::input_group_size, if the group is mxfp4afp8.
std::optional<int> E4m3Inputs(const Json& group) {
  const Json& inputs = Member(group, "input_activations");
  if (!HasMxfp4Weights(group) || Word(inputs, "type") != "float" ||
      Member(inputs, "num_bits") != 8 || Member(inputs, "dynamic") != true) {
    return std::nullopt;
  }
  if (Word(inputs, "strategy") == "token") return 0;
  if (Member(inputs, "group_size") == kFp8BlockSize) return kFp8BlockSize;
  return std::nullopt;
}

// Groups of MXFP4 have the same tensors, so where they differ only their targets tell them apart.
// A layer that none names is in the group that has a class for its target, or else in the first.
decltype(Declared::e4m3_inputs) ReadE4m3Inputs(const Json& groups) {
  std::vector<std::pair<std::shared_ptr<RE2>, std::optional<int>>> targets;
  std::set<std::optional<int>> kinds;
  std::optional<int> usual;
  for (const Json& group : groups) {
    if (!HasMxfp4Weights(group)) continue;
    const std::optional<int> kind = E4m3Inputs(group);
    if (kinds.empty()) usual = kind;
    kinds.insert(kind);
    for (const Json& target : Member(group, "targets")) {
      const std::string text = target.is_string() ? target.get<std::string>() : "";
      if (text == "Linear") usual = kind;
      const std::string regex =
          text.starts_with("re:") ? text.substr(3) : RE2::QuoteMeta(text) + "$";
      targets.emplace_back(std::make_shared<RE2>("^(?:" + regex + ")", RE2::Quiet), kind);
    }
  }
  if (kinds.size() < 2) targets.clear();
  return [targets, usual](const std::string& layer) {
    for (const auto& [regex, kind] : targets) {
      if (RE2::PartialMatch(layer, *regex)) return kind;
    }
    return usual;
  };
}

// The bits of the activations in quantd's scheme for such weights; 16 for floats.
int NativeInputBits(const Json& weights, const Json& inputs) {
  const bool is_float = Word(weights, "type") == "float";
  if (Member(weights, "num_bits") == 8) return is_float || Word(inputs, "type") == "int" ? 8 : 16;
  return is_float && Member(weights, "group_size") == kNvfp4GroupSize && inputs.is_object() ? 4
                                                                                            : 16;
}

absl::StatusOr<Declared> ReadCompressedTensors(const Json& config) {
  if (IsSet(Member(config, "transform_config"))) {
    return InvalidArgument("transform_config is set, but quantd does not read rotated weights");
  }
  const Json& sparsity = Member(config, "sparsity_config");
  if (IsSet(sparsity) && Word(sparsity, "format") != "dense") {
    return Prefixed("sparsity_config.", Unsupported(sparsity, "format", "only dense"));
  }
  if (Word(config, "format") == "marlin-24") {
    return Unsupported(config, "format", "the formats whose names end in -quantized");
  }
  Declared declared{.layout = "compressed_tensors"};
  std::set<int> packed_bits;
  for (const Json& group : Member(config, "config_groups")) {
    const Json& weights = Member(group, "weights");
    const Json& inputs = Member(group, "input_activations");
    if (!weights.is_object()) continue;
    ABSL_RETURN_IF_ERROR(CheckBits(weights, "num_bits"));
    ABSL_RETURN_IF_ERROR(CheckBlocks(weights, "block_structure"));
    const std::string format = Word(Word(group, "format").empty() ? config : group, "format");
    const int weight_bits = Member(weights, "num_bits") == 4 ? 4 : 8;
    if (format == "pack-quantized") {
      packed_bits.insert(weight_bits);
    } else if (IsOneOf(format, "int-quantized naive-quantized") && Word(weights, "type") == "int" &&
               (weight_bits == 4 || !inputs.is_object())) {
      declared.byte_bits = weight_bits;
    }
    const Json bits = inputs.is_object() ? Member(inputs, "num_bits") : Json(16);
    if (bits != (E4m3Inputs(group) ? 8 : NativeInputBits(weights, inputs)) ||
        Member(inputs, "symmetric") == false) {
      declared.notes = {
          "the input's config quantizes activations as no scheme of quantd does with such weights; "
          "the weights are read exactly, and activations follow the scheme shown"};
    }
  }
  declared.e4m3_inputs = ReadE4m3Inputs(Member(config, "config_groups"));
  if (packed_bits.size() == 1) declared.packed_bits = *packed_bits.begin();
  return declared;
}

absl::StatusOr<Declared> ReadMethod(const Json& config) {
  const std::string method = Word(config, "quant_method");
  if (method.empty()) return Declared{};
  if (method == "awq") return ReadAwq(config);
  if (method == "gptq") return ReadGptq(config);
  if (IsOneOf(method, "auto-round auto_round intel/auto-round")) return ReadAutoRound(config);
  if (IsOneOf(method, "modelopt modelopt_fp4 modelopt_fp8 modelopt_mixed"))
    return ReadModelOpt(config);
  if (method == "fbgemm_fp8") return Declared{.layout = "compressed_tensors"};
  if (method == "compressed-tensors") return ReadCompressedTensors(config);
  if (method == "quantd") return Declared{.layout = Word(config, "layout")};
  if (IsOneOf(method, "mxfp4 gpt_oss_mxfp4")) return Declared{.layout = "mxfp4"};
  if (IsOneOf(method, "fp8 deepseek_v4_fp8")) {
    ABSL_RETURN_IF_ERROR(CheckBlocks(config, "weight_block_size"));
    return Declared{.layout = "fp8"};
  }
  if (method != "qqq") {
    return Unsupported(
        config, "quant_method",
        "awq, gptq, auto-round, compressed-tensors, modelopt, fp8, fbgemm_fp8, qqq and mxfp4");
  }
  return Declared{.layout = method};
}

}  // namespace

absl::StatusOr<Declared> ReadDeclared(const Json& quantization) {
  ABSL_ASSIGN_OR_RETURN(Declared declared, ReadMethod(quantization));
  if (IsSet(Member(quantization, "kv_cache_scheme")) ||
      IsSet(Member(quantization, "kv_cache_quant_algo"))) {
    declared.scales_cache = true;
    declared.notes.emplace_back(
        "the input's config also quantizes the key-value cache, which quantd does not carry over");
  }
  return declared;
}

}  // namespace quantd::checkpoint
