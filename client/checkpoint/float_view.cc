#include "client/checkpoint/float_view.h"

#include <set>
#include <utility>

#include "client/checkpoint/names.h"
#include "client/checkpoint/transpose.h"
#include "client/checkpoint/work.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

absl::StatusOr<Tensor> DivideColumns(const Tensor& weights, const Tensor& divisors) {
  ABSL_ASSIGN_OR_RETURN(Tensor result, weights.Clone());
  for (int64_t i = 0; i < result.size(); ++i) {
    result.mutable_data<float>()[i] /= divisors.FloatAt(i % divisors.size());
  }
  return result;
}

absl::StatusOr<ExpandedMatrix> ExpandLayer(const Checkpoint& source, const StoredLayer& layer,
                                           int64_t expert, DType dtype,
                                           const client::Client& client) {
  ABSL_ASSIGN_OR_RETURN(const Unpacked unpacked, ReadMatrix(source, layer, expert));
  const bool divides = !layer.input_divisors.empty();
  ABSL_ASSIGN_OR_RETURN(const client::TensorReply reply,
                        client.Dequantize(unpacked.matrix, divides ? DType::kFloat32 : dtype));
  ExpandedMatrix expanded{reply.tensor, FormOf(unpacked.matrix), unpacked.notes};
  if (!divides) return expanded;
  expanded.notes.push_back("its columns were divided by " + Quoted(layer.input_divisors));
  const SafetensorsReader& reader = source.ReaderOf(layer.input_divisors);
  ABSL_ASSIGN_OR_RETURN(const Tensor divisors, reader.Read(layer.input_divisors));
  ABSL_ASSIGN_OR_RETURN(const Tensor weights, DivideColumns(reply.tensor, divisors));
  ABSL_ASSIGN_OR_RETURN(expanded.matrix, weights.Cast(dtype));
  return expanded;
}

using LayersByName = std::map<std::string, const StoredLayer*, std::less<>>;

// Takes the layers of a stack out of `left`, if they are all there and of one shape.
void Restack(const Stack& stack, LayersByName& left, std::vector<Expansion>& expansions) {
  Expansion expansion{.name = stack.tensor, .transposed = stack.transposed};
  const int64_t part_count = std::ssize(stack.parts);
  for (int64_t i = 0;; ++i) {
    const auto found = left.find(stack.Layer(i / part_count, i % part_count));
    if (found == left.end()) break;
    const StoredLayer& layer = expansion.layers.emplace_back(*found->second);
    if (layer.experts > 0 || layer.form.n != expansion.form().n ||
        layer.form.k != expansion.form().k) {
      return;
    }
  }
  expansion.experts = std::ssize(expansion.layers) / part_count;
  if (expansion.experts == 0 || std::ssize(expansion.layers) % part_count != 0) return;
  for (const StoredLayer& layer : expansion.layers) left.erase(layer.name);
  expansions.push_back(std::move(expansion));
}

// Experts return to the stacks that they came from, or else to those of their architecture.
std::vector<Expansion> ListExpansions(const Checkpoint& source, const Contents& contents) {
  const Architecture& architecture = source.architecture();
  LayersByName left;
  std::set<std::string_view> modules;
  for (const StoredLayer& layer : contents.layers) {
    left[layer.name] = &layer;
    modules.insert(ExpertsOf(layer.name));
  }
  std::vector<Expansion> expansions;
  for (const Stack& stack : RecordedStacks(source)) Restack(stack, left, expansions);
  if (architecture.expert_loading() != ExpertLoading::kMerged) {
    for (const std::string_view experts : modules) {
      for (const Stack& stack : architecture.StacksOf(experts)) Restack(stack, left, expansions);
    }
  }
  for (const auto& [name, layer] : left) {
    const bool transposed = layer->experts > 0 ? layer->transposed || layer->layout == "mxfp4"
                                               : architecture.Is(Trait::kTransposed, name);
    expansions.push_back({layer->float_name, {*layer}, layer->experts, transposed});
  }
  return expansions;
}

}  // namespace

int64_t Expansion::stored_bytes() const {
  int64_t bytes = 0;
  for (const StoredLayer& layer : layers) bytes += layer.size_bytes;
  return bytes;
}

absl::StatusOr<FloatView> FloatView::OfQuantized(const Checkpoint& source, const std::string& from,
                                                 std::optional<DType> dtype) {
  ABSL_ASSIGN_OR_RETURN(const Contents contents, RecognizeWhole(source, from));
  FloatView view(source);
  view.notes_ = contents.notes;
  view.entries_.clear();
  for (const std::string& name : contents.plain) view.entries_[name] = source.entries().at(name);
  for (const StoredLayer& layer : contents.layers) {
    if (!layer.input_divisors.empty()) view.entries_.erase(layer.input_divisors);
  }
  if (!dtype) dtype = source.dtype();
  for (Expansion& expansion : ListExpansions(source, contents)) {
    // gpt-oss names no type, and computes in bfloat16.
    const bool is_blocks = expansion.experts > 0 && expansion.layers.front().layout == "mxfp4";
    expansion.dtype = dtype.value_or(is_blocks ? DType::kBFloat16 : expansion.form().weight_type);
    Shape shape = {expansion.rows(), expansion.form().k};
    if (expansion.transposed) std::swap(shape[0], shape[1]);
    if (expansion.experts > 0) shape.insert(shape.begin(), expansion.experts);
    const std::string name = expansion.name;
    if (!view.entries_.emplace(name, EntryOf(Tensor::Placeholder(expansion.dtype, shape))).second) {
      return InvalidArgument(Quoted(source.path()), " has ", Quoted(name),
                             " both in floats and quantized; remove one of the two");
    }
    view.expansions_[name] = std::move(expansion);
  }
  return view;
}

const Expansion* FloatView::Find(std::string_view tensor) const {
  const auto found = expansions_.find(tensor);
  return found == expansions_.end() ? nullptr : &found->second;
}

size_t FloatView::ShardOf(std::string_view tensor) const {
  const Expansion* expansion = Find(tensor);
  return source_->ShardOf(expansion == nullptr ? tensor : expansion->layers.front().codes);
}

int64_t FloatView::StoredBytes(const Matrix& matrix) const {
  const Expansion* expansion = Find(matrix.tensor);
  if (expansion == nullptr) return matrix.size_bytes();
  return expansion->stored_bytes() / (entries_.at(matrix.tensor).size_bytes / matrix.size_bytes());
}

absl::StatusOr<ExpandedMatrix> FloatView::Expand(const Expansion& expansion, int64_t expert,
                                                 const client::Client& client) const {
  const int64_t part_count = expansion.part_count();
  const bool is_stacked = expansion.layers.front().experts > 0;
  Tensor whole;
  if (part_count > 1) {
    ABSL_ASSIGN_OR_RETURN(whole,
                          Tensor::Zeros(expansion.dtype, {expansion.rows(), expansion.form().k}));
  }
  ExpandedMatrix part;
  for (int64_t i = 0; i < part_count; ++i) {
    const StoredLayer& layer = expansion.layers[is_stacked ? 0 : expert * part_count + i];
    ABSL_ASSIGN_OR_RETURN(
        part, ExpandLayer(*source_, layer, is_stacked ? expert : 0, expansion.dtype, client));
    if (part_count == 1) break;
    std::ranges::copy(part.matrix.bytes(),
                      whole.mutable_data<std::byte>() + i * part.matrix.size_bytes());
  }
  if (part_count > 1) part.matrix = whole;
  if (expansion.transposed) {
    ABSL_ASSIGN_OR_RETURN(part.matrix, TransposeColumns(part.matrix, 0, part.matrix.dim(1)));
  }
  return part;
}

absl::StatusOr<Tensor> FloatView::Read(const Matrix& matrix, const client::Client& client) const {
  const Expansion* expansion = Find(matrix.tensor);
  if (expansion == nullptr) return source_->ReadRows(matrix, 0, matrix.n);
  ABSL_ASSIGN_OR_RETURN(const ExpandedMatrix expanded, Expand(*expansion, matrix.expert, client));
  if (matrix.transposed) return TransposeColumns(expanded.matrix, matrix.first_row, matrix.n);
  return expanded.matrix.Rows(matrix.first_row, matrix.n);
}

}  // namespace quantd::checkpoint
