#include "client/checkpoint/stored.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/config.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// The names that any layout gives its tensors. Others of a layer, such as its bias, pass through.
constexpr std::string_view kParts =
    "weight weight_packed weight_scale weight_scale_2 weight_scale_inv weight_scale_swizzled "
    "weight_global_scale weight_shape weight_zero_point weight_g_idx global_scale input_scale "
    "input_global_scale input_zero_point qweight qzeros scales scale zero_points out_scale g_idx "
    "perm B B_24 B_meta s s_channel s_group values meta crow_indices col_indices blocks";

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

// With the layouts that their names suggest.
std::vector<StoredLayer> FindLayers(const SafetensorsEntries& entries) {
  const std::vector<std::string_view> parts = absl::StrSplit(kParts, ' ');
  std::map<std::string, StoredLayer> candidates;
  for (const auto& [name, entry] : entries) {
    const auto [layer, part] = SplitName(name);
    std::string_view stem = name;
    if (std::ranges::count(parts, part) > 0) {
      candidates[std::string(layer)].tensors.emplace(part, name);
    } else if (entry.type == "U8" &&
               (absl::ConsumeSuffix(&stem, "_blocks") || absl::ConsumeSuffix(&stem, "_scales"))) {
      candidates[std::string(stem)].tensors.emplace(name.substr(stem.size() + 1), name);
    }
  }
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
    if (mark->layout == "mxfp4" && codes.shape.size() == 4 && codes.size_bytes > 0) {
      layer.experts = codes.shape[0];
    }
    for (const auto& [part, tensor] : layer.tensors)
      layer.size_bytes += entries.at(tensor).size_bytes;
    layers.push_back(std::move(layer));
  }
  std::ranges::stable_sort(layers, NaturalLess, &StoredLayer::name);
  return layers;
}

// AWQ and both versions of GPTQ have the same names.
absl::StatusOr<std::string> TellAwqFromGptq(const Checkpoint& checkpoint,
                                            const StoredLayer& layer) {
  const Shape& words = checkpoint.entries().at(layer.codes).shape;
  const std::string& zeros_name = layer.tensors.at("qzeros");
  const Shape& zero_words = checkpoint.entries().at(zeros_name).shape;
  if (words.size() == 2 && zero_words.size() == 2 && words[1] == zero_words[1]) return "awq";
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

absl::Status Settle(const Checkpoint& checkpoint, const Declared& declared, StoredLayer& layer) {
  const SafetensorsMetadata& metadata = checkpoint.ReaderOf(layer.codes).metadata();
  if (!declared.layout.empty()) {
    layer.layout = declared.layout;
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
  std::string kind = layer.layout + ShapeText(layer.options.shape);
  for (const auto& [part, name] : layer.tensors) {
    const SafetensorsEntry& entry = checkpoint.entries().at(name);
    absl::StrAppend(&kind, part, entry.type, ShapeText(entry.shape));
  }
  if (!known.contains(kind)) {
    ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ReadTensors(checkpoint, layer, 0));
    ABSL_ASSIGN_OR_RETURN(const Unpacked sample,
                          Unpack(tensors, layer.layout, layer.options.shape, layer.options.scheme));
    known[kind] = FormOf(sample.matrix);
  }
  layer.form = known[kind];
  return absl::OkStatus();
}

}  // namespace

Form FormOf(const Quantized& matrix) {
  return {.scheme = matrix.scheme,
          .n = matrix.n,
          .k = matrix.k,
          .act_order = matrix.g_idx.has_value(),
          .static_input = matrix.input_scale.has_value(),
          .float_type = matrix.float_type()};
}

std::string Describe(const Form& form) {
  const bool says_static = form.static_input && form.scheme.preset != Preset::kNvfp4;
  return absl::StrCat(quantd::Describe(form.scheme), form.act_order ? " act-order" : "",
                      says_static ? " static" : "");
}

std::string StoredLayer::MatrixName(int64_t expert) const {
  return experts > 0 ? absl::StrCat(name, ".", expert) : name;
}

bool IsQuantized(const Checkpoint& checkpoint) {
  return !Word(checkpoint.quantization(), "quant_method").empty() ||
         !FindLayers(checkpoint.entries()).empty();
}

absl::StatusOr<Contents> Recognize(const Checkpoint& checkpoint, std::string_view layout) {
  absl::StatusOr<Declared> declared = Declared{.layout = std::string(layout)};
  if (layout.empty()) declared = ReadDeclared(checkpoint.quantization());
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
    contents.plain.push_back(name);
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

absl::StatusOr<TensorMap> ReadTensors(const Checkpoint& checkpoint, const StoredLayer& layer,
                                      int64_t expert) {
  TensorMap tensors;
  for (const auto& [part, name] : layer.tensors) {
    Shape shape = checkpoint.entries().at(name).shape;
    int64_t first = 0;
    if (layer.experts > 0 && !shape.empty() && shape[0] == layer.experts) {
      shape.erase(shape.begin());
      ABSL_ASSIGN_OR_RETURN(const int64_t elements, ByteSize(DType::kUInt8, shape));
      first = expert * elements;
    }
    ABSL_ASSIGN_OR_RETURN(tensors[part], checkpoint.ReaderOf(name).ReadPart(name, first, shape));
  }
  return tensors;
}

}  // namespace quantd::checkpoint
