// The jobs of `quantctl convert` and `quantctl dequantize`.

#include <algorithm>
#include <set>
#include <utility>

#include "client/checkpoint/transpose.h"
#include "client/checkpoint/work.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using Outputs = absl::StatusOr<std::vector<Output>>;

// A Work that keeps all the plain tensors of a quantized checkpoint.
absl::StatusOr<Work> KeepPlain(const Checkpoint& source, const Contents& contents) {
  ABSL_RETURN_IF_ERROR(contents.complete);
  if (contents.layers.empty()) {
    return InvalidArgument(Quoted(source.path()),
                           " has no quantized layer; `quantctl quantize` takes such a model");
  }
  Work work;
  work.notes = contents.notes;
  const Architecture architecture = source.architecture();
  for (const std::string& name : contents.plain) {
    work.Keep(source, name, WhyPlain(source, architecture, name));
  }
  return work;
}

Row& AddRow(const std::string& name, const StoredLayer& layer, int64_t size_bytes, Work& work) {
  return work.rows.emplace_back(Row{.name = name,
                                    .shape = {layer.form.n, layer.form.k},
                                    .bytes_before = size_bytes,
                                    .form = layer.form});
}

absl::StatusOr<Quantized> Load(const Checkpoint& source, const StoredLayer& layer, int64_t expert,
                               const client::Client& client, Row& row) {
  ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ReadTensors(source, layer, expert));
  ABSL_ASSIGN_OR_RETURN(client::UnpackReply reply,
                        client.Unpack(tensors, layer.layout, layer.options));
  row.notes = std::move(reply.notes);
  row.form = FormOf(reply.matrix);
  return std::move(reply.matrix);
}

Outputs Convert(const Checkpoint& source, const StoredLayer& layer, int64_t expert,
                const std::string& layout, const client::Client& client, Row& row) {
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, Load(source, layer, expert, client, row));
  ABSL_ASSIGN_OR_RETURN(const client::PackReply packed, client.Pack(matrix, layout));
  row.notes.insert(row.notes.end(), packed.notes.begin(), packed.notes.end());
  std::vector<Output> outputs;
  AddPacked(layer.MatrixName(expert), matrix, packed.tensors, row, outputs);
  return outputs;
}

// One layer of each form is packed here and now, so that most refusals come before any work.
absl::Status TryEachForm(const Checkpoint& source, const Contents& contents,
                         const std::string& layout) {
  std::set<std::string> tried;
  for (const StoredLayer& layer : contents.layers) {
    const Form& form = layer.form;
    if (!tried.insert(absl::StrCat(Describe(form), ShapeText({{form.n, form.k}}))).second) continue;
    ABSL_ASSIGN_OR_RETURN(const TensorMap tensors, ReadTensors(source, layer, 0));
    ABSL_ASSIGN_OR_RETURN(const Unpacked sample,
                          Unpack(tensors, layer.layout, layer.options.shape, layer.options.scheme));
    ABSL_RETURN_IF_ERROR(Prefixed(Quoted(layer.name) + ": ", Pack(sample.matrix, layout).status()));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Expand(const Checkpoint& source, const StoredLayer& layer, int64_t expert,
                              std::optional<DType> dtype, bool transposes,
                              const client::Client& client, Row& row) {
  ABSL_ASSIGN_OR_RETURN(const Quantized matrix, Load(source, layer, expert, client, row));
  ABSL_ASSIGN_OR_RETURN(const client::TensorReply reply, client.Dequantize(matrix, dtype));
  row.bytes_after += reply.tensor.size_bytes();
  return transposes ? TransposeColumns(reply.tensor, 0, matrix.k) : reply.tensor;
}

// gpt-oss keeps the experts of a layer in one tensor of [experts, K, N], here written one by one.
Output ExpandExperts(const Checkpoint& source, const StoredLayer& layer, DType dtype,
                     const client::Client& client, Row& row) {
  const Tensor whole = Tensor::Placeholder(dtype, {layer.experts, layer.form.k, layer.form.n});
  return {layer.name, EntryOf(whole),
          [&source, &layer, dtype, &client, &row](const auto& slot) -> absl::Status {
            for (int64_t expert = 0; expert < layer.experts; ++expert) {
              ABSL_ASSIGN_OR_RETURN(const Tensor part, Expand(source, layer, expert, dtype,
                                                              /*transposes=*/true, client, row));
              ABSL_RETURN_IF_ERROR(slot.Write(expert * part.size_bytes(), part.bytes()));
            }
            return absl::OkStatus();
          }};
}

}  // namespace

absl::StatusOr<Work> PrepareConvert(const Checkpoint& source, const std::string& from,
                                    const std::string& layout) {
  ABSL_ASSIGN_OR_RETURN(const Contents contents, Recognize(source, from));
  ABSL_ASSIGN_OR_RETURN(Work work, KeepPlain(source, contents));
  ABSL_RETURN_IF_ERROR(TryEachForm(source, contents, layout));
  work.layout = layout;
  for (const auto& [key, value] : source.shards().front().reader.metadata()) {
    if (key.starts_with(kOwnKeyPrefix) && key != kLayoutKey) work.metadata[key] = value;
  }
  for (const StoredLayer& layer : contents.layers) {
    const int64_t size_bytes = layer.size_bytes / layer.matrix_count();
    for (int64_t expert = 0; expert < layer.matrix_count(); ++expert) {
      const std::string name = layer.MatrixName(expert);
      Row& row = AddRow(TensorName(name, "weight"), layer, size_bytes, work);
      work.jobs.push_back({.label = Quoted(name) + ": ",
                           .shard = source.ShardOf(layer.codes),
                           .source_bytes = size_bytes,
                           .memory_bytes = 3 * size_bytes,
                           .header_bytes = LayerHeaderBytes(name),
                           .run = [&source, layer, expert, layout, &row](const Clients& clients) {
                             return Convert(source, layer, expert, layout, clients.own, row);
                           }});
    }
  }
  const auto any_layer = [&](const auto& is) { return std::ranges::any_of(contents.layers, is); };
  if (any_layer([](const StoredLayer& layer) { return layer.experts > 0; })) {
    work.notes.emplace_back("each expert became a layer <name>.<number>, which only quantd reads");
  }
  if ((layout == "awq" || layout == "gptq" || layout == "gptq_v2") &&
      any_layer(
          [](const StoredLayer& layer) { return layer.form.float_type != DType::kFloat16; })) {
    work.notes.push_back(absl::StrCat("the scales keep their type, so that no weight changes, but ",
                                      "loaders of ", layout, " may round them to float16"));
  }
  return work;
}

absl::StatusOr<Work> PrepareDequantize(const Checkpoint& source, const std::string& from,
                                       std::optional<DType> dtype) {
  ABSL_ASSIGN_OR_RETURN(const Contents contents, Recognize(source, from));
  ABSL_ASSIGN_OR_RETURN(Work work, KeepPlain(source, contents));
  if (!dtype) dtype = source.dtype();
  const Architecture architecture = source.architecture();
  for (const StoredLayer& layer : contents.layers) {
    const std::string name = layer.experts > 0 ? layer.name : TensorName(layer.name, "weight");
    const bool transposes = layer.experts > 0 || IsStoredTransposed(architecture, layer.name);
    Row& row = AddRow(name, layer, layer.size_bytes, work);
    const auto run = [&source, layer, dtype, transposes, &row](const Clients& clients) -> Outputs {
      if (layer.experts > 0) {
        return std::vector{
            ExpandExperts(source, layer, dtype.value_or(DType::kBFloat16), clients.own, row)};
      }
      ABSL_ASSIGN_OR_RETURN(const Tensor weights,
                            Expand(source, layer, 0, dtype, transposes, clients.own, row));
      return std::vector{OutputOf(row.name, weights)};
    };
    const int64_t result_bytes =
        layer.form.n * layer.form.k * SizeOf(dtype.value_or(DType::kFloat32));
    work.jobs.push_back({.label = Quoted(layer.name) + ": ",
                         .shard = source.ShardOf(layer.codes),
                         .source_bytes = layer.size_bytes,
                         .memory_bytes = layer.size_bytes / layer.matrix_count() +
                                         result_bytes * (transposes ? 2 : 1),
                         .header_bytes = SafetensorsStream::HeaderBytes(name, 3),
                         .run = run});
  }
  return work;
}

}  // namespace quantd::checkpoint
