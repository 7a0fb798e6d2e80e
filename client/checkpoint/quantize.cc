// The jobs of `quantctl quantize`.

#include <algorithm>
#include <map>
#include <utility>

#include "client/checkpoint/names.h"
#include "client/checkpoint/work.h"
#include "client/cpp/bands.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using client::QuantizeOptions;
using client::QuantizeReply;

// A message of a transfer, with its copies. A larger source is worth several connections.
constexpr int64_t kTransferBytes = 8 << 20;

// Matrices to quantize in one call, so that they share a tensor scale.
struct Task {
  const Checkpoint* source;
  const Statistics* statistics;
  std::vector<Matrix> matrices;
  QuantizeOptions options;
  Form form;  // Of the first.
  Dialect dialect;
  std::vector<Row*> rows;  // One for each matrix.
};

// How many rows of a task's matrices are read and quantized at a time.
int64_t RowsAtOnce(const Task& task, const Matrix& matrix) {
  if (task.matrices.size() > 1 || matrix.transposed) return matrix.n;
  return client::RowsPerBand(matrix.dtype, matrix.n, matrix.k, task.options);
}

absl::StatusOr<QuantizeReply> Quantize(const Task& task, const Clients& clients) {
  const std::vector<Matrix>& matrices = task.matrices;
  QuantizeOptions options = task.options;
  // Matrices of one task have the same inputs.
  if (options.method == "gptq") {
    ABSL_ASSIGN_OR_RETURN(options.hessian, task.statistics->Hessian(matrices.front().layer));
  }
  if (task.form.static_input) {
    ABSL_ASSIGN_OR_RETURN(options.input_absmax,
                          task.statistics->InputAbsmax(matrices.front().layer));
  }
  if (const Matrix& matrix = matrices.front(); RowsAtOnce(task, matrix) < matrix.n) {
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
    Row& row = *task.rows[i];
    row.loss = reply.losses[i];
    row.notes = reply.notes;
    // The codec is the daemon's own, and here the codes need not travel there and back again.
    ABSL_RETURN_IF_ERROR(
        AddPacked(task.matrices[i].layer, reply.matrices[i], task.dialect, row, outputs));
  }
  return outputs;
}

absl::Status CheckStatistics(const Task& task, const Matrix& matrix) {
  const bool needs_hessian = task.options.method == "gptq";
  if (!needs_hessian && !task.form.static_input) return absl::OkStatus();
  return task.statistics->Check(matrix.layer, matrix.k, needs_hessian);
}

// What is read at once, a message on its way, the result before and after it is packed, and any
// Hessian.
int64_t MemoryBytes(const Task& task) {
  const int64_t k = task.matrices.front().k;
  int64_t bytes = task.options.method == "gptq" ? k * k * 4 : 0;
  for (const Matrix& matrix : task.matrices) {
    const int64_t rows = RowsAtOnce(task, matrix) + (matrix.transposed ? matrix.stored_rows : 0);
    bytes += rows * k * SizeOf(matrix.dtype) + std::min(matrix.size_bytes(), kTransferBytes) +
             matrix.n * k * (CodeBits(task.form.scheme.preset) + 1) / 4;
  }
  return bytes;
}

absl::Status AddJob(Task task, Work& work) {
  Job job{.shard = task.source->ShardOf(task.matrices.front().tensor),
          .memory_bytes = MemoryBytes(task)};
  for (const Matrix& matrix : task.matrices) {
    ABSL_RETURN_IF_ERROR(CheckStatistics(task, matrix));
    Row& row = work.rows.emplace_back(Row{.name = TensorName(matrix.layer, "weight"),
                                          .shape = {matrix.n, matrix.k},
                                          .bytes_before = matrix.size_bytes(),
                                          .form = task.form});
    row.form->n = matrix.n;
    task.rows.push_back(&row);
    if (work.layout == "bsr") {
      work.metadata[kInputsKeyPrefix + matrix.layer] = absl::StrCat(matrix.k);
    }
    absl::StrAppend(&job.label, job.label.empty() ? "" : ", ", Quoted(row.name));
    job.source_bytes += matrix.size_bytes();
    job.header_bytes += LayerHeaderBytes(matrix.layer);
  }
  job.label += ": ";
  job.run = [task = std::move(task)](const Clients* clients) { return Run(task, *clients); };
  work.jobs.push_back(std::move(job));
  return absl::OkStatus();
}

// gpt-oss keeps the codes of a block's experts in one tensor, and their scales in another. The
// codes are written expert by expert, while the scales wait. The loss is that of the worst expert.
absl::StatusOr<std::vector<Output>> RunStack(const Task& task, const Clients& clients) {
  const Matrix& first = task.matrices.front();
  const Shape shape = {std::ssize(task.matrices), first.n, first.k / kMxfp4GroupSize};
  ABSL_ASSIGN_OR_RETURN(Tensor scales, Tensor::Zeros(DType::kUInt8, shape));
  const Tensor blocks =
      Tensor::Placeholder(DType::kUInt8, {shape[0], shape[1], shape[2], kMxfp4GroupSize / 2});
  Row& row = *task.rows[0];
  row.bytes_after = blocks.size_bytes() + scales.size_bytes();
  const auto fill = [&task, &clients, &row, scales](const auto& slot) mutable -> absl::Status {
    Task one = task;
    for (const Matrix& matrix : task.matrices) {
      one.matrices = {matrix};
      ABSL_ASSIGN_OR_RETURN(const QuantizeReply reply, Quantize(one, clients));
      const Quantized& result = reply.matrices[0];
      ABSL_RETURN_IF_ERROR(
          slot.Write(matrix.expert * result.codes.size_bytes(), result.codes.bytes()));
      std::ranges::copy(result.scales->bytes(),
                        scales.mutable_data<std::byte>() + matrix.expert * result.scales->size());
      if (!row.loss || row.loss->relative_rms_error < reply.losses[0].relative_rms_error) {
        row.loss = reply.losses[0];
      }
    }
    return absl::OkStatus();
  };
  return std::vector<Output>{{row.name + "_blocks", EntryOf(blocks), fill},
                             OutputOf(row.name + "_scales", scales)};
}

absl::Status AddStackJob(Task task, Work& work) {
  for (const Matrix& matrix : task.matrices) ABSL_RETURN_IF_ERROR(CheckStatistics(task, matrix));
  const Matrix first = task.matrices.front();
  const SafetensorsEntry& entry = task.source->entries().at(first.tensor);
  task.rows = {&work.rows.emplace_back(Row{.name = first.tensor,
                                           .shape = entry.shape,
                                           .bytes_before = entry.size_bytes,
                                           .form = task.form})};
  const int64_t scale_bytes = entry.size_bytes / SizeOf(first.dtype) / kMxfp4GroupSize;
  work.jobs.push_back({.label = Quoted(first.tensor) + ": ",
                       .shard = task.source->ShardOf(first.tensor),
                       .source_bytes = entry.size_bytes,
                       .memory_bytes = MemoryBytes(task) / std::ssize(task.matrices) + scale_bytes,
                       .header_bytes = LayerHeaderBytes(first.tensor),
                       .run = [task = std::move(task)](const Clients* clients) {
                         return RunStack(task, *clients);
                       }});
  return absl::OkStatus();
}

// One task for each matrix, but for those that loaders fuse under one tensor scale.
absl::Status AddJobs(const Checkpoint& source, const Statistics* statistics, const Plan& plan,
                     Work& work) {
  const Architecture& architecture = source.architecture();
  std::vector<Task> tasks;
  std::map<std::pair<std::string, int64_t>, size_t> fused;
  for (const Step& step : plan.steps) {
    if (step.stays()) continue;
    Task task{&source,      statistics, {},
              step.options, step.form,  DialectOf(plan.layout, work.loader, architecture)};
    task.dialect.in_bytes = step.form.in_bytes;
    if (StacksExperts(plan.layout, architecture)) {
      task.matrices = step.matrices;
      ABSL_RETURN_IF_ERROR(AddStackJob(std::move(task), work));
      continue;
    }
    if (step.stack) work.RecordSplit(*step.stack);
    const bool fuses = IsNvfp4(step.form.scheme.preset) || plan.group_size == kPerTensor;
    for (const Matrix& matrix : step.matrices) {
      const std::string key = fuses ? architecture.FusionKey(matrix.layer) : "";
      const size_t index = key.empty()
                               ? tasks.size()
                               : fused.try_emplace({key, matrix.k}, tasks.size()).first->second;
      if (index == tasks.size()) tasks.push_back(task);
      tasks[index].matrices.push_back(matrix);
    }
  }
  for (Task& task : tasks) ABSL_RETURN_IF_ERROR(AddJob(std::move(task), work));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Work> PrepareQuantize(const Checkpoint& source, const Request& asked,
                                     const Statistics* statistics) {
  ABSL_RETURN_IF_ERROR(CheckFormatIsRead(source));
  if (IsQuantized(source)) {
    ABSL_RETURN_IF_ERROR(Recognize(source, "").status());  // It names a format that is not read.
    return InvalidArgument(
        Quoted(source.path()), " is quantized already; `quantctl convert` ",
        "changes its layout, and `quantctl dequantize` gives floats to start from");
  }
  const Architecture& architecture = source.architecture();
  Request request = asked;
  // With int8 activations, vLLM's Marlin kernels read a scale as unsigned.
  request.options.positive_scales = request.loader.value_or(Loader::kVllm) == Loader::kVllm;
  if (!source.is_folder()) request.loader = Loader::kQuantd;  // No other takes a lone file.
  request.is_whole_model = source.is_folder();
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
  work.loader = request.loader;
  work.group_size = plan.group_size;
  work.notes = plan.notes;
  ABSL_RETURN_IF_ERROR(AddJobs(source, statistics, plan, work));
  Kept kept;
  for (const Step& step : plan.steps) {
    if (step.stays()) kept.emplace_back(step.tensor, step.reason_to_keep);
  }
  KeepAll(source, kept, work);
  // Quantized, GPT-2's shapes no longer give it away.
  if (architecture.Has("transposed")) work.metadata[kModelTypeKey] = architecture.model_type();
  ABSL_RETURN_IF_ERROR(work.AskLoaders(source));
  return work;
}

}  // namespace quantd::checkpoint
