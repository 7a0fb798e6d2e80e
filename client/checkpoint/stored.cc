#include "client/checkpoint/stored.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/config.h"
#include "client/checkpoint/dialects.h"
#include "client/checkpoint/names.h"
#include "client/checkpoint/transpose.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// The names that any layout gives its tensors. Others of a layer, such as its bias, pass through.
constexpr std::string_view kParts =
    "weight weight_packed weight_scale weight_scale_2 weight_scale_inv weight_scale_swizzled "
    "weight_global_scale weight_shape weight_zero_point weight_g_idx global_scale input_scale "
    "input_global_scale input_zero_point qweight qzeros scales scale zero_points out_scale g_idx "
    "perm B B_24 B_meta s s_channel s_group values meta crow_indices col_indices blocks "
    "activation_scale qscale_weight qscale_act";

// How the names of a stack's other tensors end, after that of its codes.
constexpr std::pair<std::string_view, const char*> kStackParts[] = {
    {"_scale_inv", "weight_scale_inv"},
    {"_weight_scale_inv", "weight_scale_inv"},
    {"_scale", "weight_scale"},
    {"_weight_scale", "weight_scale"},
    {"_weight_scale_2", "weight_scale_2"},
    {"_input_scale", "input_scale"},
    {"_activation_scale", "input_scale"}};

// Formats that quantd does not read, by a shell pattern for one of their tensors.
constexpr std::pair<const char*, std::string_view> kOtherFormats[] = {
    {"*.biases", "MLX"},
    {"*.weight.absmax", "bitsandbytes"},
    {"*.weight.quant_state.*", "bitsandbytes"},
    {"*.SCB", "bitsandbytes"},
    {"*.q_invperm", "EXL2"},
    {"*.trellis", "EXL3"},
    {"*.W_q", "HQQ"},
    {"*_proj.codebooks", "AQLM"},
    {"*.weight._data*", "Quanto"},
    {"*._weight_qdata", "torchao"},
    {"*.pre_quant_scale", "ModelOpt's AWQ or SmoothQuant"},
    {"*.wscales", "Nunchaku"},
};

// The first row whose two tensors a layer has tells its layout, as far as names can.
struct Mark {
  std::string_view codes;
  std::string_view other;
  std::string_view layout;
};
constexpr Mark kMarks[] = {
    {"weight_packed", "weight_packed", "compressed_tensors"},
    {"weight", "weight_scale_2", "modelopt"},
    {"weight", "weight_scale_swizzled", "trtllm"},
    {"weight", "weight_scale_inv", "fp8"},
    {"weight", "weight_scale", "compressed_tensors"},
    {"weight", "scale", "fp8"},          // DeepSeek's own name,
    {"weight", "qscale_weight", "fp8"},  // and Mistral's.
    {"qweight", "scale", "fastdeploy"},
    {"qweight", "qzeros", "gptq"},
    {"qweight", "qweight", "gptq_marlin"},
    {"B", "s_channel", "qqq"},
    {"B", "s", "marlin"},
    {"B_24", "B_24", "marlin_24"},
    {"values", "crow_indices", "bsr"},
    {"values", "meta", "cutlass_24"},
    {"blocks", "scales", "mxfp4"},
};

void AddCandidate(const SafetensorsEntries& entries, const std::string& name,
                  std::map<std::string, StoredLayer>& candidates) {
  const auto [layer, part] = SplitName(name);
  std::string_view stem = name;
  if (IsOneOf(part, kParts)) {
    candidates[std::string(layer)].tensors.emplace(part, name);
  } else if (!ExpertsOf(name).empty() && absl::StrContains(part, "_weight_")) {
    const size_t at = name.rfind("_weight_");  // As PackLayer joins them.
    candidates[name.substr(0, at)].tensors.emplace(name.substr(at + 1), name);
  } else if (entries.at(name).type == "U8" &&
             (absl::ConsumeSuffix(&stem, "_blocks") || absl::ConsumeSuffix(&stem, "_scales"))) {
    candidates[std::string(stem)].tensors.emplace(name.substr(stem.size() + 1), name);
  } else if (entries.at(name).shape.size() == 3) {
    for (const auto& [ending, its_part] : kStackParts) {
      const std::string other = absl::StrCat(name, ending);
      if (!entries.contains(other)) continue;
      candidates[name].tensors.insert({{"weight", name}, {its_part, other}});
    }
  }
}

// With the layouts that their names suggest.
std::vector<StoredLayer> FindLayers(const SafetensorsEntries& entries) {
  std::map<std::string, StoredLayer> candidates;
  for (const auto& [name, entry] : entries) AddCandidate(entries, name, candidates);
  std::vector<StoredLayer> layers;
  for (auto& [name, layer] : candidates) {
    const auto* mark = std::ranges::find_if(kMarks, [&](const Mark& mark) {
      return layer.tensors.contains(std::string(mark.codes)) &&
             layer.tensors.contains(std::string(mark.other));
    });
    if (mark == std::end(kMarks)) continue;
    layer.codes = layer.tensors.at(std::string(mark->codes));
    const SafetensorsEntry& codes = entries.at(layer.codes);
    // Scales may lie beside weights that are still floats.
    if (mark->codes == "weight" && codes.dtype() && IsWideFloat(*codes.dtype())) continue;
    layer.name = name;
    layer.layout = mark->layout;
    layer.float_name = TensorName(name, "weight");
    const bool is_blocks = mark->layout == "mxfp4";
    if (codes.size_bytes > 0 && (is_blocks ? codes.shape.size() == 4
                                           : mark->codes == "weight" && codes.shape.size() == 3)) {
      layer.experts = codes.shape[0];
      layer.float_name = is_blocks ? name : layer.codes;
    }
    for (const auto& [part, tensor] : layer.tensors) {
      layer.size_bytes += entries.at(tensor).size_bytes;
    }
    layers.push_back(std::move(layer));
  }
  std::ranges::stable_sort(layers, NaturalLess, &StoredLayer::name);
  return layers;
}

bool HasAwqShapes(const Checkpoint& checkpoint, const StoredLayer& layer) {
  if (!layer.tensors.contains("qzeros")) return false;
  const Shape& words = checkpoint.entries().at(layer.codes).shape;
  const Shape& zero_words = checkpoint.entries().at(layer.tensors.at("qzeros")).shape;
  return words.size() == 2 && zero_words.size() == 2 && words[1] == zero_words[1];
}

// AWQ and both versions of GPTQ have the same names.
absl::StatusOr<std::string> TellAwqFromGptq(const Checkpoint& checkpoint,
                                            const StoredLayer& layer) {
  if (HasAwqShapes(checkpoint, layer)) return "awq";
  const std::string& zeros_name = layer.tensors.at("qzeros");
  ABSL_ASSIGN_OR_RETURN(const Tensor zeros, checkpoint.ReaderOf(zeros_name).Read(zeros_name));
  const auto is_all = [&](int byte) {
    return std::ranges::all_of(zeros.bytes(), [&](auto b) { return static_cast<int>(b) == byte; });
  };
  if (is_all(0x77) || is_all(0x7F)) return "gptq";
  if (is_all(0x88) || is_all(0x80)) return "gptq_v2";
  return InvalidArgument("its zero points may be GPTQ's version 1 or 2, which differ by one, and ",
                         "there is no config to say which; name the model's folder, or add ",
                         "--from gptq or --from gptq_v2");
}

void Rename(StoredLayer& layer, const std::string& part, std::string to) {
  if (auto node = layer.tensors.extract(part); node && !layer.tensors.contains(to)) {
    layer.tensors.emplace(std::move(to), node.mapped());
  } else if (node) {
    layer.tensors.insert(std::move(node));
  }
}

// Releases of FP8 and MXFP4 name their scales as they like, and one config may cover both. So the
// types and shapes say what a layer is, and it gets the names that compressed-tensors has for that.
absl::Status SettleFloatCodes(const SafetensorsEntries& entries, StoredLayer& layer) {
  for (const char* part : {"activation_scale", "qscale_act"}) Rename(layer, part, "input_scale");
  const bool is_inverse = layer.tensors.contains("weight_scale_inv");
  for (const char* part : {"weight_scale_inv", "scale", "qscale_weight"}) {
    Rename(layer, part, "weight_scale");
  }
  if (layer.tensors.contains("weight_scale_2")) {
    layer.codec = "modelopt";
    return absl::OkStatus();
  }
  if (!layer.tensors.contains("weight_scale")) return absl::OkStatus();
  const SafetensorsEntry& codes = entries.at(layer.codes);
  const SafetensorsEntry& scales = entries.at(layer.tensors.at("weight_scale"));
  const bool has_exponents = IsOneOf(scales.type, "F8_E8M0 U8");
  if (codes.type != "F8_E4M3") {
    if (!has_exponents) return absl::OkStatus();
    Rename(layer, "weight", "weight_packed");
  } else if (has_exponents && scales.size_bytes * kMxfp4GroupSize == codes.size_bytes) {
    return InvalidArgument("it is MXFP8, which quantd does not read");
  } else if (is_inverse && scales.shape.size() >= 2 && codes.shape.size() >= 2 &&
             scales.shape.back() == CeilDiv(codes.shape.back(), kFp8BlockSize) &&
             scales.shape.rbegin()[1] == CeilDiv(codes.shape.rbegin()[1], kFp8BlockSize)) {
    layer.options.scheme.group_size = kFp8BlockSize;
  }
  layer.codec = "compressed_tensors";
  return absl::OkStatus();
}

absl::Status Settle(const Checkpoint& checkpoint, const Declared& declared, StoredLayer& layer) {
  const SafetensorsMetadata& metadata = checkpoint.ReaderOf(layer.codes).metadata();
  if (!declared.layout.empty()) {
    layer.layout = declared.has_awq && HasAwqShapes(checkpoint, layer) ? "awq" : declared.layout;
  } else if (metadata.contains(kLayoutKey)) {
    layer.layout = metadata.at(kLayoutKey);
  } else if (layer.layout == "gptq") {
    ABSL_ASSIGN_OR_RETURN(layer.layout, TellAwqFromGptq(checkpoint, layer));
  }
  const auto has = [&](const char* part) { return layer.tensors.contains(part); };
  if ((has("weight_global_scale") && !has("input_global_scale")) ||
      (has("weight_scale_2") && !has("input_scale"))) {
    layer.options.scheme.name = "nvfp4a16";
  }
  layer.options.scheme.group_size = declared.group_size;
  layer.codec = layer.layout;
  layer.act_order = declared.act_order;
  if (declared.e4m3_inputs) {
    layer.e4m3_inputs = declared.e4m3_inputs(layer.name);
  } else if (const auto own = metadata.find(kE4m3InputsKeyPrefix + layer.name);
             own != metadata.end()) {
    layer.e4m3_inputs = own->second == "0" ? 0 : kFp8BlockSize;
  }
  const SafetensorsEntry& codes = checkpoint.entries().at(layer.codes);
  if (has("weight") && IsOneOf(layer.layout, "fp8 modelopt compressed_tensors")) {
    ABSL_RETURN_IF_ERROR(SettleFloatCodes(checkpoint.entries(), layer));
    const auto stack = FindStack(checkpoint.entries(), layer.codes, checkpoint.architecture());
    layer.transposed = stack && stack->transposed;
    if (has("weight") && codes.type == "I8") layer.byte_bits = declared.byte_bits;
  }
  if (has("weight_packed") && !has("weight_shape") && codes.type == "I32" &&
      codes.shape.size() == 2 && codes.size_bytes > 0 && declared.packed_bits > 0) {
    layer.options.shape = {codes.shape[0], codes.shape[1] * 32 / declared.packed_bits};
  }
  const auto inputs = metadata.find(kInputsKeyPrefix + layer.name);
  if (int64_t k = 0;
      has("crow_indices") && inputs != metadata.end() && absl::SimpleAtoi(inputs->second, &k)) {
    const Shape& blocks = checkpoint.entries().at(layer.codes).shape;
    const Shape& starts = checkpoint.entries().at(layer.tensors.at("crow_indices")).shape;
    if (blocks.size() == 3 && starts.size() == 1 && blocks[1] <= kMaxRows &&
        starts[0] <= kMaxRows) {
      layer.options.shape = {(starts[0] - 1) * blocks[1], k};
    }
  }
  return absl::OkStatus();
}

absl::Status Survey(const Checkpoint& checkpoint, std::map<std::string, Form>& known,
                    StoredLayer& layer) {
  std::string kind =
      absl::StrCat(layer.layout, ShapeText(layer.options.shape), layer.e4m3_inputs.value_or(-1));
  for (const auto& [part, name] : layer.tensors) {
    const SafetensorsEntry& entry = checkpoint.entries().at(name);
    absl::StrAppend(&kind, part, entry.type, ShapeText(entry.shape));
  }
  if (!known.contains(kind)) {
    ABSL_ASSIGN_OR_RETURN(const Unpacked sample, ReadMatrix(checkpoint, layer, 0));
    known[kind] = FormOf(sample.matrix);
  }
  layer.form = known[kind];
  return absl::OkStatus();
}

// For models with GELU, AutoAWQ divides the activation by a tensor such as mlp.act.scales. The
// layer after it is the one beside it with as many inputs.
absl::Status AttachDivisors(const std::string& name, int64_t size,
                            std::vector<StoredLayer>& layers) {
  const std::string prefix = TensorName(SplitName(SplitName(name).first).first, "");
  std::vector<StoredLayer*> found;
  for (auto layer = std::ranges::lower_bound(layers, prefix, NaturalLess, &StoredLayer::name);
       layer != layers.end() && layer->name.starts_with(prefix); ++layer) {
    if (layer->form.k == size) found.push_back(&*layer);
  }
  if (found.size() != 1) {
    return InvalidArgument(Quoted(name), " scales an activation, and quantd cannot tell which ",
                           "layer takes that; start from the model's floats");
  }
  found[0]->input_divisors = name;
  return absl::OkStatus();
}

// One expert's share of a tensor. Types that DType lacks come as bytes.
absl::StatusOr<Tensor> ReadShare(const Checkpoint& checkpoint, const std::string& name,
                                 const StoredLayer& layer, int64_t expert) {
  const SafetensorsEntry& entry = checkpoint.entries().at(name);
  const SafetensorsReader& reader = checkpoint.ReaderOf(name);
  Shape shape = entry.shape;
  const bool is_shared = layer.experts == 0 || shape.empty() || shape[0] != layer.experts;
  if (!is_shared) shape.erase(shape.begin());
  ABSL_ASSIGN_OR_RETURN(const int64_t elements, ByteSize(DType::kUInt8, shape));
  const int64_t first = is_shared ? 0 : expert * elements;
  const bool is_nibbles = name == layer.codes && entry.type == "I8" &&
                          !layer.tensors.contains("weight") && layer.codec == "compressed_tensors";
  Tensor tensor;
  if (entry.type == "F8_E8M0" || is_nibbles) {
    ABSL_ASSIGN_OR_RETURN(tensor, Tensor::Zeros(DType::kUInt8, shape));
    ABSL_RETURN_IF_ERROR(
        reader.ReadBytes(name, first, std::span(tensor.mutable_data<std::byte>(), elements)));
  } else {
    ABSL_ASSIGN_OR_RETURN(tensor, reader.ReadPart(name, first, shape));
  }
  if (layer.experts > 0 && name != layer.codes && elements == 1) return tensor.Reshaped({});
  if (layer.transposed && tensor.rank() == 2) return TransposeColumns(tensor, 0, tensor.dim(1));
  return tensor;
}

absl::StatusOr<Tensor> PowersOfTwo(const Tensor& exponents) {
  constexpr int kBias = 127;
  ABSL_ASSIGN_OR_RETURN(Tensor powers, Tensor::Zeros(DType::kFloat32, exponents.shape()));
  for (int64_t i = 0; i < powers.size(); ++i) {
    powers.mutable_data<float>()[i] = std::ldexp(1.0F, exponents.data<uint8_t>()[i] - kBias);
  }
  return powers;
}

// Some writers leave g_idx all zeros, or all -1, and mean groups in order.
absl::Status DropBlankGroupIndex(const StoredLayer& layer, TensorMap& tensors) {
  for (const char* part : {"g_idx", "weight_g_idx"}) {
    const auto found = tensors.find(part);
    if (found == tensors.end() || found->second.size() == 0) continue;
    const std::span<const std::byte> bytes = found->second.bytes();
    if ((bytes[0] != std::byte{0} && bytes[0] != std::byte{0xFF}) ||
        std::ranges::count(bytes, bytes[0]) != std::ssize(bytes)) {
      continue;
    }
    const auto scales = tensors.find("scales");
    if (layer.act_order && scales != tensors.end() && scales->second.rank() == 2 &&
        scales->second.dim(0) > 1) {
      return InvalidArgument(
          "its g_idx is blank, but desc_act is true, so the order of its inputs ",
          "is lost; if it had none, set desc_act to false");
    }
    tensors.erase(found);
  }
  return absl::OkStatus();
}

}  // namespace

std::string StoredLayer::MatrixName(int64_t expert) const {
  return experts > 0 ? absl::StrCat(name, ".", expert) : name;
}

absl::Status CheckFormatIsRead(const Checkpoint& checkpoint) {
  const auto refuse = [&](std::string_view format) {
    return InvalidArgument(Quoted(checkpoint.path()), " is quantized by ", format,
                           ", whose format quantd does not read; start from the model's floats");
  };
  const Json& config = checkpoint.quantization();
  if (config.contains("load_in_4bit") || config.contains("load_in_8bit"))
    return refuse("bitsandbytes");
  if (Word(config, "quant_method") == "mlx") return refuse("MLX");
  for (const auto& [name, entry] : checkpoint.entries()) {
    for (const auto& [pattern, format] : kOtherFormats) {
      if (fnmatch(pattern, name.c_str(), 0) == 0) return refuse(format);
    }
    if (entry.type == "U32" && name.ends_with(".weight")) return refuse("MLX");
  }
  if (config.empty() || !Word(config, "quant_method").empty()) return absl::OkStatus();
  return refuse("a tool whose quantization_config has no quant_method");
}

bool IsQuantized(const Checkpoint& checkpoint) {
  return !checkpoint.quantization().empty() || !FindLayers(checkpoint.entries()).empty();
}

absl::StatusOr<Contents> Recognize(const Checkpoint& checkpoint, std::string_view layout) {
  absl::StatusOr<Declared> declared = Declared{.layout = std::string(layout)};
  if (layout.empty()) {
    ABSL_RETURN_IF_ERROR(CheckFormatIsRead(checkpoint));
    declared = ReadDeclared(checkpoint.quantization());
  }
  ABSL_RETURN_IF_ERROR(
      Prefixed(absl::StrCat("in the quantization config of ", Quoted(checkpoint.path()), ", "),
               declared.status()));

  Contents contents{.layers = FindLayers(checkpoint.entries()), .notes = declared->notes};
  SafetensorsEntries rest = checkpoint.entries();
  std::map<std::string, Form> known;
  for (StoredLayer& layer : contents.layers) {
    absl::Status status = Settle(checkpoint, *declared, layer);
    if (status.ok()) status = Survey(checkpoint, known, layer);
    ABSL_RETURN_IF_ERROR(Prefixed(
        absl::StrCat(Quoted(layer.name), " in ", Quoted(checkpoint.path()), ": "), status));
    for (const auto& [part, name] : layer.tensors) rest.erase(name);
  }
  for (const auto& [name, entry] : rest) {
    if (declared->scales_cache && IsCacheScale(name)) continue;
    contents.plain.push_back(name);
    if (name.ends_with(".scales") && entry.shape.size() == 1 && !contents.layers.empty() &&
        contents.layers.front().layout == "awq") {
      contents.complete.Update(AttachDivisors(name, entry.shape[0], contents.layers));
    }
    const bool has_codes = entry.type.starts_with("F8") ||
                           (entry.type.ends_with('8') && SplitName(name).second == "weight");
    if (has_codes) {
      contents.complete.Update(InvalidArgument(
          Quoted(name), " in ", Quoted(checkpoint.path()), " is ", entry.type, " ",
          ShapeText(entry.shape), " without the scales of any layout that quantd reads; ",
          "if it is one shard of a model, name the folder"));
    }
  }
  std::ranges::stable_sort(contents.plain, NaturalLess);
  return contents;
}

absl::StatusOr<Contents> RecognizeWhole(const Checkpoint& checkpoint, std::string_view layout) {
  ABSL_ASSIGN_OR_RETURN(Contents contents, Recognize(checkpoint, layout));
  ABSL_RETURN_IF_ERROR(contents.complete);
  if (!contents.layers.empty()) return contents;
  return InvalidArgument(Quoted(checkpoint.path()),
                         " has no quantized layer; `quantctl quantize` takes such a model");
}

absl::StatusOr<Unpacked> ReadMatrix(const Checkpoint& checkpoint, const StoredLayer& layer,
                                    int64_t expert) {
  TensorMap tensors;
  for (const auto& [part, name] : layer.tensors) {
    ABSL_ASSIGN_OR_RETURN(tensors[part], ReadShare(checkpoint, name, layer, expert));
  }
  if (const auto scales = tensors.find("weight_scale");
      scales != tensors.end() && scales->second.dtype() == DType::kUInt8 &&
      checkpoint.entries().at(layer.codes).type == "F8_E4M3") {
    ABSL_ASSIGN_OR_RETURN(scales->second, PowersOfTwo(scales->second));
  }
  ABSL_RETURN_IF_ERROR(DropBlankGroupIndex(layer, tensors));
  Shape shape = layer.options.shape;
  if (layer.byte_bits != 0) {
    shape = tensors["weight"].shape();
    ABSL_RETURN_IF_ERROR(PackBytes(layer.byte_bits, tensors));
  }
  ABSL_ASSIGN_OR_RETURN(Unpacked unpacked,
                        Unpack(tensors, layer.codec, shape, layer.options.scheme));
  if (Scheme& scheme = unpacked.matrix.scheme; layer.e4m3_inputs && IsMxfp4(scheme.preset)) {
    scheme.preset = Preset::kMxfp4afp8;
    scheme.input_group_size = *layer.e4m3_inputs;
  }
  return unpacked;
}

absl::Status CheckNoDivisors(const StoredLayer& layer) {
  if (layer.input_divisors.empty()) return absl::OkStatus();
  return InvalidArgument(Quoted(layer.name), " expects its inputs divided by ",
                         Quoted(layer.input_divisors), ", which only loaders of awq do; ",
                         "`quantctl dequantize` folds that into its weights");
}

}  // namespace quantd::checkpoint
