#include <algorithm>
#include <nlohmann/json.hpp>

#include "client/checkpoint/config.h"
#include "formats/scheme.h"
#include "formats/status.h"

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

absl::StatusOr<Declared> ReadAwq(const Json& config) {
  for (const char* key : {"version", "format"}) {
    const std::string version = Word(config, key);
    if (!version.empty() && version != "gemm") return Unsupported(config, key, "only AWQ's gemm");
  }
  if (Member(config, "zero_point") == false) return Unsupported(config, "zero_point", "only true");
  return Declared{.layout = "awq"};
}

absl::StatusOr<Declared> ReadGptq(const Json& config) {
  ABSL_RETURN_IF_ERROR(CheckBits(config, "bits"));
  const char* key = Word(config, "checkpoint_format").empty() ? "format" : "checkpoint_format";
  Declared declared{.layout = Word(config, key)};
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

absl::StatusOr<Declared> ReadModelOpt(const Json& config) {
  const std::string algorithm = Word(config, "quant_algo");
  if (algorithm != "nvfp4" && algorithm != "w4a16_nvfp4" && algorithm != "fp8") {
    return Unsupported(config, "quant_algo", "NVFP4, W4A16_NVFP4 and FP8");
  }
  return Declared{.layout = "modelopt"};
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
  for (const Json& group : Member(config, "config_groups")) {
    const Json& weights = Member(group, "weights");
    const Json& inputs = Member(group, "input_activations");
    if (!weights.is_object()) continue;
    ABSL_RETURN_IF_ERROR(CheckBits(weights, "num_bits"));
    ABSL_RETURN_IF_ERROR(CheckBlocks(weights, "block_structure"));
    const Json bits = inputs.is_object() ? Member(inputs, "num_bits") : Json(16);
    if (bits != NativeInputBits(weights, inputs) || Member(inputs, "symmetric") == false) {
      declared.notes = {
          "the input's config quantizes activations as no scheme of quantd does with such weights; "
          "the weights are read exactly, and activations follow the scheme shown"};
    }
  }
  return declared;
}

absl::StatusOr<Declared> ReadMethod(const Json& config) {
  const std::string method = Word(config, "quant_method");
  if (method.empty()) return Declared{};
  if (method == "awq") return ReadAwq(config);
  if (method == "gptq") return ReadGptq(config);
  if (method == "modelopt") return ReadModelOpt(config);
  if (method == "compressed-tensors") return ReadCompressedTensors(config);
  if (method == "quantd") return Declared{.layout = Word(config, "layout")};
  if (method == "fp8") {
    ABSL_RETURN_IF_ERROR(CheckBlocks(config, "weight_block_size"));
  } else if (method != "qqq" && method != "mxfp4") {
    return Unsupported(config, "quant_method",
                       "awq, gptq, compressed-tensors, modelopt, fp8, qqq and mxfp4");
  }
  return Declared{.layout = method};
}

}  // namespace

absl::StatusOr<Declared> ReadDeclared(const Json& quantization) {
  ABSL_ASSIGN_OR_RETURN(Declared declared, ReadMethod(quantization));
  if (IsSet(Member(quantization, "kv_cache_scheme")) ||
      IsSet(Member(quantization, "kv_cache_quant_algo"))) {
    declared.notes.emplace_back(
        "the input's config also quantizes the key-value cache, which quantd does not carry over");
  }
  return declared;
}

}  // namespace quantd::checkpoint
