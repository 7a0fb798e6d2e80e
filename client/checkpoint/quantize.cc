// The jobs of `quantctl quantize`.

#include <algorithm>
#include <utility>

#include "client/checkpoint/work.h"
#include "client/cpp/bands.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using client::QuantizeOptions;
using client::QuantizeReply;

// A message of a transfer, with its copies. A larger source is worth several connections.
constexpr int64_t kTransferBytes = 8 << 20;

// All that a job needs.
struct Task {
  const Checkpoint* source;
  const Statistics* statistics;
  Step step;
  std::string layout;
  bool static_inputs;
  std::vector<Row*> rows;  // One for each matrix.
};

// How many rows of a step's matrices are read and quantized at a time.
int64_t RowsAtOnce(const Step& step, const Matrix& matrix) {
  if (step.matrices.size() > 1 || matrix.transposed) return matrix.n;
  return client::RowsPerBand(matrix.dtype, matrix.n, matrix.k, step.options);
}

absl::StatusOr<QuantizeReply> Quantize(const Task& task, const Clients& clients) {
  const std::vector<Matrix>& matrices = task.step.matrices;
  QuantizeOptions options = task.step.options;
  // Matrices of one step have the same inputs.
  if (options.method == "gptq") {
    ABSL_ASSIGN_OR_RETURN(options.hessian, task.statistics->Hessian(matrices.front().layer));
  }
  if (task.static_inputs) {
    ABSL_ASSIGN_OR_RETURN(options.input_absmax,
                          task.statistics->InputAbsmax(matrices.front().layer));
  }
  if (const Matrix& matrix = matrices.front(); RowsAtOnce(task.step, matrix) < matrix.n) {
    const auto read = [&](int64_t first, int64_t count) {
      return task.source->ReadRows(matrix, first, count);
    };
    return clients.own.QuantizeRows(matrix.dtype, matrix.n, matrix.k, read, options);
  }
  std::vector<Tensor> sources;
  for (const Matrix& matrix : matrices) {
    ABSL_ASSIGN_OR_RETURN(sources.emplace_back(), task.source->ReadRows(matrix, 0, matrix.n));
  }
  const bool is_large = options.hessian || sources.front().size_bytes() > 2 * kTransferBytes;
  return (is_large ? clients.shared : clients.own).Quantize(sources, options);
}

absl::StatusOr<std::vector<Output>> Run(const Task& task, const Clients& clients) {
  ABSL_ASSIGN_OR_RETURN(const QuantizeReply reply, Quantize(task, clients));
  std::vector<Output> outputs;
  for (size_t i = 0; i < reply.matrices.size(); ++i) {
    // The codec is the daemon's own, and here the codes need not travel there and back again.
    ABSL_ASSIGN_OR_RETURN(const Packed packed, Pack(reply.matrices[i], task.layout));
    Row& row = *task.rows[i];
    AddPacked(task.step.matrices[i].layer, reply.matrices[i], packed.tensors, row, outputs);
    row.loss = reply.losses[i];
    row.notes = reply.notes;
    row.notes.insert(row.notes.end(), packed.notes.begin(), packed.notes.end());
  }
  return outputs;
}

absl::Status AddJob(Task task, Work& work) {
  const Step& step = task.step;
  const bool needs_hessian = step.options.method == "gptq";
  Job job{.shard = task.source->ShardOf(step.tensor)};
  for (const Matrix& matrix : step.matrices) {
    if (needs_hessian || task.static_inputs) {
      ABSL_RETURN_IF_ERROR(task.statistics->Check(matrix.layer, matrix.k, needs_hessian));
    }
    ABSL_ASSIGN_OR_RETURN(const Scheme scheme,
                          ResolveScheme(step.options.scheme, matrix.n, matrix.k));
    Row& row = work.rows.emplace_back(
        Row{.name = TensorName(matrix.layer, "weight"),
            .shape = {matrix.n, matrix.k},
            .bytes_before = matrix.size_bytes(),
            .form = Form{scheme, matrix.n, matrix.k, step.options.act_order, task.static_inputs}});
    task.rows.push_back(&row);
    if (work.layout == "bsr")
      work.metadata[kInputsKeyPrefix + matrix.layer] = absl::StrCat(matrix.k);

    absl::StrAppend(&job.label, job.label.empty() ? "" : ", ", Quoted(row.name));
    job.source_bytes += matrix.size_bytes();
    job.header_bytes += LayerHeaderBytes(matrix.layer);
    // What is read at once, a message on its way, and the result before and after it is packed.
    const int64_t rows = RowsAtOnce(step, matrix) + (matrix.transposed ? matrix.stored_rows : 0);
    job.memory_bytes += rows * matrix.k * SizeOf(matrix.dtype) +
                        std::min(matrix.size_bytes(), kTransferBytes) +
                        matrix.n * matrix.k * (CodeBits(scheme.preset) + 1) / 4;
  }
  if (needs_hessian) job.memory_bytes += step.matrices.front().k * step.matrices.front().k * 4;
  job.label += ": ";
  job.run = [task = std::move(task)](const Clients& clients) { return Run(task, clients); };
  work.jobs.push_back(std::move(job));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Work> PrepareQuantize(const Checkpoint& source, const Request& request,
                                     const Statistics* statistics) {
  if (IsQuantized(source)) {
    return InvalidArgument(
        Quoted(source.path()), " is quantized already; `quantctl convert` ",
        "changes its layout, and `quantctl dequantize` gives floats to start from");
  }
  const Architecture architecture = source.architecture();
  Work work;
  SafetensorsEntries entries;
  for (const auto& [name, entry] : source.entries()) {
    if (source.shards()[source.ShardOf(name)].is_extra) {
      work.Keep(source, name, "in a file beside the model");
    } else {
      entries.emplace(name, entry);
    }
  }
  ABSL_ASSIGN_OR_RETURN(const Plan plan, MakePlan(entries, architecture, request));
  work.layout = plan.layout;
  work.group_size = plan.group_size;
  work.notes = plan.notes;
  for (const Step& step : plan.steps) {
    if (step.matrices.empty()) {
      work.Keep(source, step.tensor, step.reason_to_keep);
    } else {
      ABSL_RETURN_IF_ERROR(
          AddJob({&source, statistics, step, plan.layout, plan.static_inputs}, work));
    }
  }
  // Quantized, GPT-2's shapes no longer give it away.
  if (FamilyName(architecture) == "GPT-2") work.metadata[kModelTypeKey] = architecture.model_type;
  return work;
}

}  // namespace quantd::checkpoint
