// The jobs of `quantctl convert`.

#include <algorithm>
#include <set>
#include <utility>

#include "client/checkpoint/names.h"
#include "client/checkpoint/work.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// One matrix of a stored layer, and the layers that its rows become.
struct Conversion {
  StoredLayer layer;
  int64_t expert = 0;
  std::vector<std::string> names;
  std::vector<Row*> rows;
};

// Of a matrix in one of the schemes in which experts come stacked.
Quantized RowsOf(Quantized matrix, int64_t first, int64_t count) {
  const int shift = ScaleRowShift(matrix.scheme);
  matrix.n = count;
  matrix.codes = matrix.codes.Rows(first, count);
  if (matrix.scales) {
    matrix.scales = matrix.scales->Rows(first >> shift, ((count - 1) >> shift) + 1);
  }
  return matrix;
}

absl::StatusOr<std::vector<Output>> Convert(const Checkpoint& source, const Conversion& conversion,
                                            const Dialect& dialect) {
  ABSL_ASSIGN_OR_RETURN(const Unpacked unpacked,
                        ReadMatrix(source, conversion.layer, conversion.expert));
  const Quantized& whole = unpacked.matrix;
  const int64_t count = whole.n / std::ssize(conversion.names);
  std::vector<Output> outputs;
  for (size_t i = 0; i < conversion.names.size(); ++i) {
    Row& row = *conversion.rows[i];
    row.notes = unpacked.notes;
    const Quantized matrix = count == whole.n ? whole : RowsOf(whole, i * count, count);
    ABSL_RETURN_IF_ERROR(AddPacked(conversion.names[i], matrix, dialect, row, outputs));
  }
  return outputs;
}

// One layer of each form is packed here and now, so that most refusals come before any work.
absl::Status TryEachForm(const Checkpoint& source, const Contents& contents,
                         const std::string& layout) {
  std::set<std::string> tried;
  for (const StoredLayer& layer : contents.layers) {
    if (layout != "awq") {
      ABSL_RETURN_IF_ERROR(CheckNoDivisors(layer));
    }
    const Form& form = layer.form;
    if (!tried.insert(absl::StrCat(Describe(form), ShapeText({{form.n, form.k}}))).second) continue;
    ABSL_ASSIGN_OR_RETURN(const Unpacked sample, ReadMatrix(source, layer, 0));
    ABSL_RETURN_IF_ERROR(Prefixed(Quoted(layer.name) + ": ", Pack(sample.matrix, layout).status()));
  }
  return absl::OkStatus();
}

// Stacked experts become the layers that `quantize` would make of them.
absl::StatusOr<Stack> StackOf(const StoredLayer& layer, const Architecture& architecture) {
  std::optional<Stack> stack = architecture.FindStack(layer.float_name);
  if (!stack) stack = {layer.float_name, layer.name + ".experts", {"proj"}};
  stack->transposed = layer.transposed || layer.layout == "mxfp4";
  const bool has_blocks = layer.form.scheme.preset == Preset::kFp8 && layer.form.scheme.grouped();
  const int64_t multiple = std::ssize(stack->parts) * (has_blocks ? kFp8BlockSize : 1);
  if (stack->parts.size() == 1 || layer.form.n % multiple == 0) return *stack;
  return InvalidArgument(Quoted(layer.name),
                         " has scales that span its gate and its up projection, ",
                         "which every layout keeps apart; use `quantctl dequantize`");
}

absl::Status AddJobs(const Checkpoint& source, const StoredLayer& layer, Work& work) {
  const Dialect dialect = DialectOf(work.layout, work.loader, source.architecture());
  Stack stack;
  if (layer.experts > 0) {
    ABSL_ASSIGN_OR_RETURN(stack, StackOf(layer, source.architecture()));
    work.RecordSplit(stack);
  }
  const int64_t size_bytes = layer.size_bytes / layer.matrix_count();
  for (int64_t expert = 0; expert < layer.matrix_count(); ++expert) {
    Conversion conversion{layer, expert};
    for (size_t i = 0; i < stack.parts.size(); ++i)
      conversion.names.push_back(stack.Layer(expert, i));
    if (layer.experts == 0) conversion.names = {layer.name};
    const int64_t part_count = std::ssize(conversion.names);
    Job job{.label = Quoted(layer.MatrixName(expert)) + ": ",
            .shard = source.ShardOf(layer.codes),
            .source_bytes = size_bytes,
            .memory_bytes = 3 * size_bytes};
    Form form = layer.form;
    form.n /= part_count;
    for (const std::string& name : conversion.names) {
      conversion.rows.push_back(&work.rows.emplace_back(Row{.name = TensorName(name, "weight"),
                                                            .shape = {form.n, form.k},
                                                            .bytes_before = size_bytes / part_count,
                                                            .form = form}));
      work.RecordInputs(source, name, form.scheme);
      job.header_bytes += LayerHeaderBytes(name);
    }
    job.run = [&source, conversion = std::move(conversion), dialect](const Clients*) {
      return Convert(source, conversion, dialect);
    };
    work.jobs.push_back(std::move(job));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Work> PrepareConvert(const Checkpoint& source, const std::string& from,
                                    const std::string& layout, std::optional<Loader> loader) {
  ABSL_ASSIGN_OR_RETURN(const Contents contents, RecognizeWhole(source, from));
  ABSL_RETURN_IF_ERROR(TryEachForm(source, contents, layout));
  if (StacksExperts(layout, source.architecture()) && source.is_folder()) {
    return InvalidArgument("convert does not stack experts, as the layout mxfp4 of this ",
                           "architecture has them; dequantize, and quantize with --scheme mxfp4");
  }
  Work work;
  work.layout = layout;
  work.loader = source.is_folder() ? loader : Loader::kQuantd;
  work.needs_daemon = false;
  work.notes = contents.notes;
  for (const auto& [key, value] : source.shards().front().reader.metadata()) {
    if (key.starts_with(kOwnKeyPrefix) && key != kLayoutKey) work.metadata[key] = value;
  }
  for (const StoredLayer& layer : contents.layers)
    ABSL_RETURN_IF_ERROR(AddJobs(source, layer, work));
  KeepAll(source, WithReasons(source, contents.plain), work);
  const auto is_wide = [](const StoredLayer& layer) {
    return layer.form.float_type != DType::kFloat16;
  };
  if (IsOneOf(layout, "awq gptq gptq_v2") && std::ranges::any_of(contents.layers, is_wide)) {
    work.notes.push_back(absl::StrCat("the scales keep their type, so that no weight changes, but ",
                                      "loaders of ", layout, " may round them to float16"));
  }
  ABSL_RETURN_IF_ERROR(work.AskLoaders(source));
  return work;
}

}  // namespace quantd::checkpoint
