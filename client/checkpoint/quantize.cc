// The jobs of `quantctl quantize`.

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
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

struct Task : Rounding {
  const FloatView* floats;
  Evidence evidence;
  Dialect dialect;
  std::vector<Row*> rows;  // One for each matrix.
};

// How many rows of a task's matrices are read and quantized at a time.
int64_t RowsAtOnce(const Task& task, const Matrix& matrix) {
  const bool is_expanded = task.floats->Find(matrix.tensor) != nullptr;
  if (task.matrices.size() > 1 || matrix.transposed || is_expanded) return matrix.n;
  return client::RowsPerBand(matrix.dtype, matrix.n, matrix.k, task.options);
}

absl::StatusOr<QuantizeReply> AskDaemon(const Task& task, const Clients& clients) {
  const Statistics* statistics = task.evidence.statistics;
  const std::vector<Matrix>& matrices = task.matrices;
  QuantizeOptions options = task.options;
  // Matrices of one task have the same inputs.
  if (options.method == "gptq") {
    ABSL_ASSIGN_OR_RETURN(options.hessian, statistics->Hessian(matrices.front()));
  }
  if (task.form.static_input) {
    ABSL_ASSIGN_OR_RETURN(options.input_absmax, statistics->InputAbsmax(matrices.front()));
  }
  if (const Matrix& matrix = matrices.front(); RowsAtOnce(task, matrix) < matrix.n) {
    const auto read = [&](int64_t first, int64_t count) {
      return task.floats->source().ReadRows(matrix, first, count);
    };
    return clients.own.QuantizeRows(matrix.dtype, matrix.n, matrix.k, read, options);
  }
  const bool is_large = options.hessian || matrices.front().size_bytes() > 2 * kTransferBytes;
  const client::Client& client = is_large ? clients.shared : clients.own;
  const PlacementScope scope(&client.placement());
  std::vector<Tensor> sources;
  for (const Matrix& matrix : matrices) {
    ABSL_ASSIGN_OR_RETURN(sources.emplace_back(), task.floats->Read(matrix, clients.own));
  }
  return client.Quantize(sources, options);
}

// One for each matrix.
absl::StatusOr<std::vector<Rounded>> Quantize(const Task& task, const Clients* clients) {
  std::vector<Rounded> results;
  if (const Journal* journal = task.evidence.journal) {
    for (const Matrix& matrix : task.matrices) {
      ABSL_ASSIGN_OR_RETURN(results.emplace_back(), journal->Get(matrix.layer));
    }
    return results;
  }
  ABSL_ASSIGN_OR_RETURN(const QuantizeReply reply, AskDaemon(task, *clients));
  for (size_t i = 0; i < reply.matrices.size(); ++i) {
    results.push_back({.matrix = reply.matrices[i], .loss = reply.losses[i], .notes = reply.notes});
  }
  return results;
}

absl::StatusOr<std::vector<Output>> Run(const Task& task, const Clients* clients) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Rounded> results, Quantize(task, clients));
  std::vector<Output> outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    Row& row = *task.rows[i];
    row.loss = results[i].loss;
    row.output_error = results[i].output_error;
    row.notes = results[i].notes;
    // The codec is the daemon's own, and here the codes need not travel there and back again.
    ABSL_RETURN_IF_ERROR(
        AddPacked(task.matrices[i].layer, results[i].matrix, task.dialect, row, outputs));
  }
  return outputs;
}

absl::Status CheckStatistics(const Task& task, const Matrix& matrix) {
  const Statistics* statistics = task.evidence.statistics;
  const bool needs_hessian = task.options.method == "gptq";
  if (statistics == nullptr || (!needs_hessian && !task.form.static_input)) return absl::OkStatus();
  return statistics->Check(matrix, needs_hessian);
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
  work.roundings.push_back(task);
  Job job{.shard = task.floats->ShardOf(task.matrices.front().tensor),
          .memory_bytes = MemoryBytes(task)};
  for (const Matrix& matrix : task.matrices) {
    ABSL_RETURN_IF_ERROR(CheckStatistics(task, matrix));
    Row& row = work.rows.emplace_back(Row{.name = TensorName(matrix.layer, "weight"),
                                          .shape = {matrix.n, matrix.k},
                                          .bytes_before = task.floats->StoredBytes(matrix),
                                          .form = task.form,
                                          .group_size = task.form.scheme.group_size});
    row.form->n = matrix.n;
    task.rows.push_back(&row);
    if (work.layout == "bsr") {
      work.metadata[kInputsKeyPrefix + matrix.layer] = absl::StrCat(matrix.k);
    }
    work.RecordInputs(task.floats->source(), matrix.layer, task.form.scheme);
    absl::StrAppend(&job.label, job.label.empty() ? "" : ", ", Quoted(row.name));
    job.source_bytes += matrix.size_bytes();
    job.header_bytes += LayerHeaderBytes(matrix.layer);
  }
  job.label += ": ";
  job.run = [task = std::move(task)](const Clients* clients) { return Run(task, clients); };
  work.jobs.push_back(std::move(job));
  return absl::OkStatus();
}

// gpt-oss keeps the codes of a block's experts in one tensor, and their scales in another. The
// codes are written expert by expert, while the scales wait. The loss is that of the worst expert.
absl::StatusOr<std::vector<Output>> RunStack(const Task& task, const Clients* clients) {
  const Matrix& first = task.matrices.front();
  const Shape shape = {std::ssize(task.matrices), first.n, first.k / kMxfp4GroupSize};
  ABSL_ASSIGN_OR_RETURN(Tensor scales, Tensor::Zeros(DType::kUInt8, shape));
  const Tensor blocks =
      Tensor::Placeholder(DType::kUInt8, {shape[0], shape[1], shape[2], kMxfp4GroupSize / 2});
  Row& row = *task.rows[0];
  row.bytes_after = blocks.size_bytes() + scales.size_bytes();
  const auto fill = [&task, clients, &row, scales](const auto& slot) mutable -> absl::Status {
    Task one = task;
    for (const Matrix& matrix : task.matrices) {
      one.matrices = {matrix};
      ABSL_ASSIGN_OR_RETURN(const std::vector<Rounded> results, Quantize(one, clients));
      const auto& [result, loss, output_error, notes] = results.front();
      ABSL_RETURN_IF_ERROR(
          slot.Write(matrix.expert * result.codes.size_bytes(), result.codes.bytes()));
      std::ranges::copy(result.scales->bytes(),
                        scales.mutable_data<std::byte>() + matrix.expert * result.scales->size());
      if (!row.loss || row.loss->relative_rms_error < loss.relative_rms_error) row.loss = loss;
      row.output_error = std::max(row.output_error, output_error);
    }
    return absl::OkStatus();
  };
  return std::vector<Output>{{row.name + "_blocks", EntryOf(blocks), fill},
                             OutputOf(row.name + "_scales", scales)};
}

absl::Status AddStackJob(Task task, Work& work) {
  for (const Matrix& matrix : task.matrices) {
    ABSL_RETURN_IF_ERROR(CheckStatistics(task, matrix));
    work.roundings.push_back({{matrix}, task.options, task.form});
  }
  const Matrix first = task.matrices.front();
  const SafetensorsEntry& entry = task.floats->entries().at(first.tensor);
  task.rows = {&work.rows.emplace_back(
      Row{.name = first.tensor,
          .shape = entry.shape,
          .bytes_before = task.floats->StoredBytes(first) * std::ssize(task.matrices),
          .form = task.form})};
  const int64_t scale_bytes = entry.size_bytes / SizeOf(first.dtype) / kMxfp4GroupSize;
  work.jobs.push_back({.label = Quoted(first.tensor) + ": ",
                       .shard = task.floats->ShardOf(first.tensor),
                       .source_bytes = entry.size_bytes,
                       .memory_bytes = MemoryBytes(task) / std::ssize(task.matrices) + scale_bytes,
                       .header_bytes = LayerHeaderBytes(first.tensor),
                       .run = [task = std::move(task)](const Clients* clients) {
                         return RunStack(task, clients);
                       }});
  return absl::OkStatus();
}

// One task for each matrix, but for those that loaders fuse under one tensor scale, and for stacks
// that stay whole.
std::vector<Task> ListTasks(const Checkpoint& source, const Evidence& evidence, const Plan& plan,
                            Work& work) {
  const Architecture& architecture = source.architecture();
  std::vector<Task> tasks;
  std::map<std::pair<std::string, int64_t>, size_t> fused;
  for (const Step& step : plan.steps) {
    if (step.stays()) continue;
    Task task{{.options = step.options, .form = step.form},
              work.floats.get(),
              evidence,
              DialectOf(plan.layout, work.loader, architecture)};
    task.dialect.in_bytes = step.form.in_bytes;
    if (StacksExperts(plan.layout, architecture)) {
      tasks.emplace_back(task).matrices = step.matrices;
      continue;
    }
    if (step.stack) work.RecordSplit(*step.stack);
    const bool fuses =
        IsNvfp4(step.form.scheme.preset) || step.options.scheme.group_size == kPerTensor;
    for (const Matrix& matrix : step.matrices) {
      const std::string key = fuses ? architecture.FusionKey(matrix.layer) : "";
      const size_t index = key.empty()
                               ? tasks.size()
                               : fused.try_emplace({key, matrix.k}, tasks.size()).first->second;
      if (index == tasks.size()) tasks.push_back(task);
      tasks[index].matrices.push_back(matrix);
    }
  }
  return tasks;
}

// Text does not reach some layers, such as those for multi-token prediction. They need no data.
void RoundUnreachedByMse(const Request& request, std::vector<Task>& tasks, Work& work) {
  std::vector<std::string> layers;
  for (Task& task : tasks) {
    if (task.options.method != "gptq" || std::ranges::all_of(task.matrices, request.is_reached)) {
      continue;
    }
    task.evidence = {};
    task.options.method = "mse";
    task.options.damping = {};
    task.options.act_order = task.form.act_order = false;
    for (const Matrix& matrix : task.matrices) layers.push_back(matrix.layer);
  }
  if (layers.empty()) return;
  work.notes.push_back(absl::StrCat(
      "calibration did not reach these layers, so they were rounded by mse",
      request.calibrates ? ", and the KL divergence leaves them out: " : ": ", NamesText(layers)));
}

absl::Status AddJobs(const Checkpoint& source, const Request& request, const Evidence& evidence,
                     const Plan& plan, Work& work) {
  std::vector<Task> tasks = ListTasks(source, evidence, plan, work);
  if (request.is_reached) RoundUnreachedByMse(request, tasks, work);
  work.needs_daemon = false;
  const auto add = StacksExperts(plan.layout, source.architecture()) ? AddStackJob : AddJob;
  for (Task& task : tasks) {
    if (task.options.method != "gptq" && !task.form.static_input) task.evidence = {};
    work.needs_daemon |= task.evidence.journal == nullptr;
    ABSL_RETURN_IF_ERROR(add(std::move(task), work));
  }
  return absl::OkStatus();
}

absl::StatusOr<FloatView> ViewOf(const Checkpoint& source, const Evidence& evidence) {
  ABSL_RETURN_IF_ERROR(CheckFormatIsRead(source));
  if (!IsQuantized(source)) return FloatView(source);
  if (evidence.statistics != nullptr) {
    return InvalidArgument("--stats is set, but ", Quoted(source.path()),
                           " is quantized already; use --calibrate, or start from the original");
  }
  return FloatView::OfQuantized(source, "", std::nullopt);
}

// Those that are quantized in the source are written in floats.
void AddKept(const Kept& kept, Work& work) {
  Kept copied;
  for (const auto& [name, reason] : kept) {
    if (const Expansion* expansion = work.floats->Find(name)) {
      work.Expand(*expansion, reason + "; expanded to floats");
    } else {
      copied.emplace_back(name, reason);
    }
  }
  KeepAll(work.floats->source(), copied, work);
}

}  // namespace

absl::StatusOr<Work> PrepareQuantize(const Checkpoint& source, const Request& asked,
                                     const Evidence& evidence) {
  ABSL_ASSIGN_OR_RETURN(FloatView floats, ViewOf(source, evidence));
  const Architecture& architecture = source.architecture();
  Request request = asked;
  // With int8 activations, vLLM's Marlin kernels read a scale as unsigned.
  request.options.positive_scales = request.loader.value_or(Loader::kVllm) == Loader::kVllm;
  // No other loader reads a single file.
  if (!source.is_folder()) request.loader = Loader::kQuantd;
  request.is_whole_model = source.is_folder();
  if (const Statistics* statistics = evidence.statistics) {
    request.has_statistics = true;
    request.is_reached = [statistics](const Matrix& one) { return !statistics->Skips(one); };
    request.has_outliers = std::bind_front(&Statistics::HasOutliers, statistics);
  } else if (const Journal* journal = evidence.journal) {
    request.is_reached = [journal](const Matrix& one) { return journal->Has(one.layer); };
    request.has_outliers = [journal](const Matrix& one) {
      const absl::StatusOr<Rounded> rounded = journal->Get(one.layer);
      return rounded.ok() && !rounded->matrix.input_scale;
    };
  }
  Work work;
  work.floats = std::make_unique<FloatView>(std::move(floats));
  SafetensorsEntries entries;
  Kept kept;
  for (const auto& [name, entry] : work.floats->entries()) {
    if (source.shards()[work.floats->ShardOf(name)].is_extra) {
      kept.emplace_back(name, "in a file beside the model");
    } else {
      entries.emplace(name, entry);
    }
  }
  ABSL_ASSIGN_OR_RETURN(const Plan plan, MakePlan(entries, architecture, request));
  work.layout = plan.layout;
  work.loader = request.loader;
  work.group_size = plan.group_size;
  work.scales_cache = request.scales_cache;
  work.notes = work.floats->notes();
  if (!work.floats->expansions().empty()) {
    work.notes.emplace_back(
        "the source is quantized already, so the errors add to its own; `quantctl convert` changes "
        "a layout without loss");
  }
  work.notes.insert(work.notes.end(), plan.notes.begin(), plan.notes.end());
  ABSL_RETURN_IF_ERROR(AddJobs(source, request, evidence, plan, work));
  for (const Step& step : plan.steps) {
    if (request.scales_cache && IsCacheScale(step.tensor)) continue;  // New ones take their place.
    if (step.stays()) kept.emplace_back(step.tensor, step.reason_to_keep);
  }
  AddKept(kept, work);
  // GPT-2 cannot be recognised by its shapes once it is quantized.
  if (architecture.Has("transposed")) work.metadata[kModelTypeKey] = architecture.model_type();
  ABSL_RETURN_IF_ERROR(work.AskLoaders(source));
  return work;
}

}  // namespace quantd::checkpoint
