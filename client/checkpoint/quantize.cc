// The jobs of `quantctl quantize`.

#include <algorithm>
#include <cmath>
#include <utility>

#include "client/checkpoint/work.h"
#include "formats/stack.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using client::QuantizeLoss;
using client::QuantizeOptions;
using client::QuantizeReply;

// The codes of a band of 16-bit weights come back inside the reply.
constexpr int64_t kBandBytes = 8 << 20;

// All that a job needs.
struct Task {
  const Checkpoint* source;
  const Statistics* statistics;
  Step step;
  std::string layout;
  bool static_inputs;
  std::vector<Row*> rows;  // One for each matrix.
};

// How many rows to read and quantize at a time; all, where they depend on one another.
int64_t RowsAtOnce(const Step& step, Preset preset) {
  const Matrix& matrix = step.matrices.front();
  const QuantizeOptions& options = step.options;
  const bool has_tensor_scale =
      IsNvfp4(preset) || preset == Preset::kW4afp8 || options.scheme.group_size == kPerTensor;
  if (has_tensor_scale || matrix.transposed || options.method == "gptq" ||
      options.scheme.sparsity == Sparsity::kBlock) {
    return matrix.n;
  }
  return BandRows(matrix.n, matrix.size_bytes() / matrix.n, kBandBytes);
}

QuantizeLoss Merged(const QuantizeLoss& a, const QuantizeLoss& b) {
  const double norm = std::hypot(a.source_norm, b.source_norm);
  const double error =
      std::hypot(a.relative_rms_error * a.source_norm, b.relative_rms_error * b.source_norm);
  return {.relative_rms_error = norm > 0 ? error / norm : 0,
          .max_abs_error = std::max(a.max_abs_error, b.max_abs_error),
          .dropped_nonzeros = a.dropped_nonzeros + b.dropped_nonzeros,
          .source_norm = norm};
}

// The source is never in memory as a whole, here or in the daemon.
absl::StatusOr<QuantizeReply> QuantizeBands(const Task& task, const QuantizeOptions& options,
                                            int64_t rows, const client::Client& client) {
  const Matrix& matrix = task.step.matrices.front();
  std::vector<Quantized> bands;
  QuantizeLoss loss;
  for (int64_t first = 0; first < matrix.n; first += rows) {
    ABSL_ASSIGN_OR_RETURN(const Tensor band,
                          task.source->ReadRows(matrix, first, std::min(rows, matrix.n - first)));
    ABSL_ASSIGN_OR_RETURN(const QuantizeReply reply, client.Quantize({band}, options));
    bands.push_back(reply.matrices.front());
    loss = Merged(loss, reply.losses.front());
  }
  ABSL_ASSIGN_OR_RETURN(Quantized whole, StackRows(bands));
  return QuantizeReply{.matrices = {std::move(whole)}, .losses = {loss}};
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
  const int64_t rows = RowsAtOnce(task.step, task.rows.front()->form->scheme.preset);
  if (rows < matrices.front().n) {
    absl::StatusOr<QuantizeReply> reply = QuantizeBands(task, options, rows, clients.own);
    // Only the whole matrix gets a refusal with the right position, or may fare better.
    if (!absl::IsInvalidArgument(reply.status())) return reply;
  }
  std::vector<Tensor> sources;
  for (const Matrix& matrix : matrices) {
    ABSL_ASSIGN_OR_RETURN(sources.emplace_back(), task.source->ReadRows(matrix, 0, matrix.n));
  }
  const bool is_large = options.hessian || sources.front().size_bytes() > 2 * kBandBytes;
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
    const int64_t rows =
        RowsAtOnce(step, scheme.preset) + (matrix.transposed ? matrix.stored_rows : 0);
    job.memory_bytes += rows * matrix.k * SizeOf(matrix.dtype) +
                        std::min(matrix.size_bytes(), kBandBytes) +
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
  ABSL_ASSIGN_OR_RETURN(const Plan plan, MakePlan(source.entries(), architecture, request));
  Work work;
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
