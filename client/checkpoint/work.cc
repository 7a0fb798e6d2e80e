#include "client/checkpoint/work.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "client/checkpoint/names.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

constexpr int64_t kCopyChunkBytes = 2 << 20;

absl::Status CopyBytes(const Checkpoint& source, const std::string& name, int64_t offset,
                       const SafetensorsStream::Slot& slot) {
  const int64_t size = source.entries().at(name).size_bytes;
  std::vector<std::byte> chunk;
  for (int64_t done = 0; done < size; done += kCopyChunkBytes) {
    chunk.resize(std::min(kCopyChunkBytes, size - done));
    ABSL_RETURN_IF_ERROR(source.ReaderOf(name).ReadBytes(name, done, chunk));
    ABSL_RETURN_IF_ERROR(slot.Write(offset + done, chunk));
  }
  return absl::OkStatus();
}

// Adds a tensor that has the bytes of `pieces`, which are of one size, one after the other.
void AddCopy(const Checkpoint& source, const std::string& name, const SafetensorsEntry& entry,
             const std::vector<std::string>& pieces, std::string reason, Work& work) {
  work.rows.push_back({.name = name,
                       .shape = entry.shape,
                       .bytes_before = entry.size_bytes,
                       .bytes_after = entry.size_bytes,
                       .reason_to_keep = std::move(reason)});
  const int64_t piece_bytes = entry.size_bytes / std::ssize(pieces);
  const Output output{name, entry,
                      [&source, pieces, piece_bytes](const auto& slot) -> absl::Status {
                        for (size_t i = 0; i < pieces.size(); ++i) {
                          ABSL_RETURN_IF_ERROR(CopyBytes(source, pieces[i], i * piece_bytes, slot));
                        }
                        return absl::OkStatus();
                      }};
  work.jobs.push_back({.shard = source.ShardOf(pieces.front()),
                       .source_bytes = entry.size_bytes,
                       .memory_bytes = std::min(entry.size_bytes, kCopyChunkBytes),
                       .header_bytes = SafetensorsStream::HeaderBytes(name, entry.shape.size()),
                       .run = [output](const Clients*) { return std::vector{output}; }});
}

// Takes the tensors of a stack out of `kept`, if they are all there and alike.
void KeepStacked(const Checkpoint& source, const Stack& stack,
                 std::map<std::string, std::string>& kept, Work& work) {
  std::vector<std::string> pieces;
  const auto part_count = std::ssize(stack.parts);
  for (int64_t i = 0;; ++i) {
    std::string piece = TensorName(stack.Layer(i / part_count, i % part_count), "weight");
    if (!kept.contains(piece)) break;
    pieces.push_back(std::move(piece));
  }
  if (pieces.empty() || std::ssize(pieces) % part_count != 0) return;
  SafetensorsEntry entry = source.entries().at(pieces.front());
  const auto differs = [&](const std::string& piece) {
    const SafetensorsEntry& other = source.entries().at(piece);
    return other.shape.size() != 2 || other.shape != entry.shape || other.type != entry.type;
  };
  if (std::ranges::any_of(pieces, differs)) return;
  entry.shape = {std::ssize(pieces) / part_count, part_count * entry.shape[0], entry.shape[1]};
  entry.size_bytes *= std::ssize(pieces);
  AddCopy(source, stack.tensor, entry, pieces, kept[pieces.front()] + "; stacked", work);
  for (const std::string& piece : pieces) kept.erase(piece);
}

}  // namespace

void Work::Keep(const Checkpoint& source, const std::string& name, std::string reason) {
  AddCopy(source, name, source.entries().at(name), {name}, std::move(reason), *this);
}

absl::Status Work::Add(const CacheScale& scale) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(DType::kFloat32, {1}));
  *tensor.mutable_data<float>() = scale.value;
  rows.push_back({.name = scale.name,
                  .shape = tensor.shape(),
                  .bytes_after = tensor.size_bytes(),
                  .reason_to_keep = "a new scale for the key-value cache"});
  const Output output = OutputOf(scale.name, tensor);
  jobs.push_back({.shard = floats->ShardOf(scale.beside),
                  .header_bytes = SafetensorsStream::HeaderBytes(scale.name, 1),
                  .run = [output](const Clients*) { return std::vector{output}; }});
  return absl::OkStatus();
}

Kept WithReasons(const Checkpoint& source, const std::vector<std::string>& names) {
  const Architecture& architecture = source.architecture();
  Kept kept;
  for (const std::string& name : names) {
    const std::string reason =
        ReasonToKeep(name, ListMatrices(source.entries(), name, architecture), architecture);
    kept.emplace_back(name, reason.empty() ? "not quantized in the input" : reason);
  }
  return kept;
}

void KeepAll(const Checkpoint& source, const Kept& kept, Work& work) {
  const Architecture& architecture = source.architecture();
  const bool stacks =
      work.loader == Loader::kTransformers && NeedsFloatExpertsStacked(work.MakeOffer(source));
  std::map<std::string, std::string> left(kept.begin(), kept.end());
  for (const auto& [name, reason] : kept) {
    const std::string_view experts = ExpertsOf(SplitName(name).first);
    if (stacks && !experts.empty() && left.contains(name)) {
      for (const char* own : {"gate_up_proj", "up_proj", "down_proj"}) {
        if (const auto stack = architecture.FindStack(TensorName(experts, own))) {
          KeepStacked(source, *stack, left, work);
        }
      }
    }
    if (left.erase(name) > 0) work.Keep(source, name, reason);
  }
}

int64_t LayerHeaderBytes(std::string_view layer) {
  constexpr int64_t kMaxTensors = 5;
  return kMaxTensors *
         SafetensorsStream::HeaderBytes(TensorName(layer, "weight_scale_swizzled"), 3);
}

absl::Status AddPacked(const std::string& layer, const Quantized& matrix, const Dialect& dialect,
                       Row& row, std::vector<Output>& outputs) {
  ABSL_ASSIGN_OR_RETURN(const Packed packed, PackLayer(layer, matrix, dialect));
  const bool has_float_inputs = row.form && row.form->has_float_inputs;
  row.form = FormOf(matrix);
  row.form->in_bytes = dialect.in_bytes;
  row.form->has_float_inputs = has_float_inputs;
  row.notes.insert(row.notes.end(), packed.notes.begin(), packed.notes.end());
  for (const auto& [name, tensor] : packed.tensors) {
    outputs.push_back(OutputOf(name, tensor));
    row.bytes_after += tensor.size_bytes();
  }
  return absl::OkStatus();
}

void Work::RecordInputs(const Checkpoint& source, const std::string& layer, const Scheme& scheme) {
  const bool config_says = source.is_folder() && layout == "compressed_tensors";
  if (scheme.preset != Preset::kMxfp4afp8 || config_says) return;
  metadata[kE4m3InputsKeyPrefix + layer] = absl::StrCat(scheme.input_group_size);
}

void Work::RecordSplit(const Stack& stack) {
  const Json json = {
      {"experts", stack.experts}, {"parts", stack.parts}, {"transposed", stack.transposed}};
  metadata[absl::StrCat(kStackKeyPrefix, stack.tensor)] = json.dump();
  split_experts.insert(stack.experts);
}

std::vector<Stack> RecordedStacks(const Checkpoint& source) {
  std::vector<Stack> stacks;
  for (const auto& [key, text] : source.shards().front().reader.metadata()) {
    if (!key.starts_with(kStackKeyPrefix)) continue;
    const Json json = ParseJsonObject(text).value_or(Json());
    const Json& parts = Member(json, "parts");
    const auto is_text = [](const Json& value) { return value.is_string(); };
    if (is_text(Member(json, "experts")) && parts.is_array() && !parts.empty() &&
        std::all_of(parts.begin(), parts.end(), is_text)) {
      stacks.push_back({key.substr(kStackKeyPrefix.size()), json["experts"], parts,
                        Member(json, "transposed") == true});
    }
  }
  return stacks;
}

Offer Work::MakeOffer(const Checkpoint& source) const {
  std::vector<Layer> layers;
  for (const Row& row : rows) {
    const auto [layer, part] = SplitName(row.name);
    if (row.shape.size() == 2 && part == "weight") {
      const bool has_own_size = row.form && row.group_size > 0;
      layers.push_back(
          {.name = std::string(layer),
           .form = has_own_size ? AsDeclared(*row.form, row.group_size, layout) : row.form,
           .was_stacked = split_experts.contains(ExpertsOf(layer))});
    }
    if (row.shape.size() != 3) continue;
    if (const std::optional<Stack> stack = source.architecture().FindStack(row.name)) {
      layers.push_back({stack->Layer(0, 0), row.form, /*is_stacked=*/true});
    }
  }
  int64_t usual_size = group_size;
  for (const Layer& layer : layers) {
    if (layer.form && usual_size <= 0) usual_size = layer.form->scheme.group_size;
  }
  for (Layer& layer : layers) {
    if (layer.form) layer.form = AsDeclared(*layer.form, usual_size, layout);
  }
  return {&source.architecture(), layout, loader, std::move(layers)};
}

absl::Status Work::AskLoaders(const Checkpoint& source) {
  if (!source.is_folder()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(verdicts, Judge(MakeOffer(source)));
  return absl::OkStatus();
}

}  // namespace quantd::checkpoint
