// The jobs of `quantctl dequantize`.

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "client/checkpoint/names.h"
#include "client/checkpoint/transpose.h"
#include "client/checkpoint/work.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// A float tensor, and the stored layers that it is made of.
struct Expansion {
  std::string name;
  // One, which may hold all experts; or else the parts of each expert in turn.
  std::vector<StoredLayer> layers;
  int64_t experts = 0;  // 0 for a matrix.
  bool transposed = false;

  const Form& form() const { return layers.front().form; }
  int64_t part_count() const {
    return layers.front().experts > 0 ? 1 : std::ssize(layers) / std::max<int64_t>(experts, 1);
  }
  int64_t rows() const { return form().n * part_count(); }
};

absl::StatusOr<Tensor> DivideColumns(const Tensor& weights, const Tensor& divisors) {
  ABSL_ASSIGN_OR_RETURN(Tensor result, weights.Clone());
  for (int64_t i = 0; i < result.size(); ++i) {
    result.mutable_data<float>()[i] /= divisors.FloatAt(i % divisors.size());
  }
  return result;
}

absl::StatusOr<Tensor> Expand(const Checkpoint& source, const StoredLayer& layer, int64_t expert,
                              std::optional<DType> dtype, const client::Client& client, Row& row) {
  ABSL_ASSIGN_OR_RETURN(const Unpacked unpacked, ReadMatrix(source, layer, expert));
  row.notes = unpacked.notes;
  row.form = FormOf(unpacked.matrix);
  const bool divides = !layer.input_divisors.empty();
  ABSL_ASSIGN_OR_RETURN(const client::TensorReply reply,
                        client.Dequantize(unpacked.matrix, divides ? DType::kFloat32 : dtype));
  if (!divides) return reply.tensor;
  row.notes.push_back(absl::StrCat("its columns were divided by ", Quoted(layer.input_divisors)));
  const SafetensorsReader& reader = source.ReaderOf(layer.input_divisors);
  ABSL_ASSIGN_OR_RETURN(const Tensor divisors, reader.Read(layer.input_divisors));
  ABSL_ASSIGN_OR_RETURN(const Tensor weights, DivideColumns(reply.tensor, divisors));
  return weights.Cast(dtype.value_or(unpacked.matrix.weight_type()));
}

// The matrix of one expert, or the only one.
absl::StatusOr<Tensor> ExpandMatrix(const Checkpoint& source, const Expansion& expansion,
                                    int64_t expert, std::optional<DType> dtype,
                                    const client::Client& client, Row& row) {
  const int64_t part_count = expansion.part_count();
  Tensor whole;
  for (int64_t i = 0; i < part_count; ++i) {
    const bool is_stacked = expansion.layers.front().experts > 0;
    const StoredLayer& layer = expansion.layers[is_stacked ? 0 : expert * part_count + i];
    ABSL_ASSIGN_OR_RETURN(const Tensor part,
                          Expand(source, layer, is_stacked ? expert : 0, dtype, client, row));
    if (part_count == 1) {
      whole = part;
      break;
    }
    if (i == 0) {
      ABSL_ASSIGN_OR_RETURN(whole, Tensor::Zeros(part.dtype(), {expansion.rows(), part.dim(1)}));
    }
    std::ranges::copy(part.bytes(), whole.mutable_data<std::byte>() + i * part.size_bytes());
  }
  row.bytes_after += whole.size_bytes();
  return expansion.transposed ? TransposeColumns(whole, 0, whole.dim(1)) : whole;
}

// A stack is written expert by expert.
absl::StatusOr<Output> Run(const Checkpoint& source, const Expansion& expansion,
                           std::optional<DType> dtype, const client::Client& client, Row& row) {
  ABSL_ASSIGN_OR_RETURN(const Tensor first, ExpandMatrix(source, expansion, 0, dtype, client, row));
  if (expansion.experts == 0) return OutputOf(expansion.name, first);
  const Tensor whole =
      Tensor::Placeholder(first.dtype(), {expansion.experts, first.dim(0), first.dim(1)});
  const auto fill = [&source, &expansion, first, &client, &row](const auto& slot) -> absl::Status {
    ABSL_RETURN_IF_ERROR(slot.Write(0, first.bytes()));
    for (int64_t expert = 1; expert < expansion.experts; ++expert) {
      ABSL_ASSIGN_OR_RETURN(const Tensor part,
                            ExpandMatrix(source, expansion, expert, first.dtype(), client, row));
      ABSL_RETURN_IF_ERROR(slot.Write(expert * part.size_bytes(), part.bytes()));
    }
    return absl::OkStatus();
  };
  return Output{expansion.name, EntryOf(whole), fill};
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
  std::ranges::stable_sort(expansions, NaturalLess, &Expansion::name);
  return expansions;
}

void AddJob(const Checkpoint& source, Expansion expansion, std::optional<DType> dtype, Work& work) {
  Row& row = work.rows.emplace_back(Row{.name = expansion.name,
                                        .shape = {expansion.rows(), expansion.form().k},
                                        .form = expansion.form()});
  for (const StoredLayer& layer : expansion.layers) row.bytes_before += layer.size_bytes;
  const int64_t matrix_bytes =
      row.shape[0] * row.shape[1] * SizeOf(dtype.value_or(DType::kFloat32));
  const int64_t copies = 1 + (expansion.transposed ? 1 : 0) + (expansion.experts > 0 ? 2 : 0);
  if (expansion.experts > 0) row.shape.insert(row.shape.begin(), expansion.experts);
  Job job{.label = Quoted(expansion.name) + ": ",
          .shard = source.ShardOf(expansion.layers.front().codes),
          .source_bytes = row.bytes_before,
          .memory_bytes =
              row.bytes_before / std::max<int64_t>(expansion.experts, 1) + copies * matrix_bytes,
          .header_bytes = SafetensorsStream::HeaderBytes(expansion.name, 3)};
  job.run = [&source, expansion = std::move(expansion), dtype,
             &row](const Clients* clients) -> absl::StatusOr<std::vector<Output>> {
    ABSL_ASSIGN_OR_RETURN(const Output output, Run(source, expansion, dtype, clients->own, row));
    return std::vector{output};
  };
  work.jobs.push_back(std::move(job));
}

}  // namespace

absl::StatusOr<Work> PrepareDequantize(const Checkpoint& source, const std::string& from,
                                       std::optional<DType> dtype) {
  ABSL_ASSIGN_OR_RETURN(Contents contents, RecognizeWhole(source, from));
  std::set<std::string> folded;
  for (const StoredLayer& layer : contents.layers) folded.insert(layer.input_divisors);
  std::erase_if(contents.plain,
                [&](const std::string& name) { return !name.empty() && folded.contains(name); });
  Work work;
  work.notes = contents.notes;
  KeepAll(source, WithReasons(source, contents.plain), work);
  if (!dtype) dtype = source.dtype();
  for (Expansion& expansion : ListExpansions(source, contents)) {
    // gpt-oss names no type, and computes in bfloat16.
    const bool is_blocks = expansion.experts > 0 && expansion.layers.front().layout == "mxfp4";
    AddJob(source, std::move(expansion), !dtype && is_blocks ? DType::kBFloat16 : dtype, work);
  }
  return work;
}

}  // namespace quantd::checkpoint
