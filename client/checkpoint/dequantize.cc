// The jobs of `quantctl dequantize`.

#include <algorithm>
#include <memory>
#include <utility>

#include "client/checkpoint/names.h"
#include "client/checkpoint/work.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// A stack is written expert by expert.
absl::StatusOr<Output> RunExpansion(const FloatView& floats, const Expansion& expansion,
                                    const client::Client& client, Row& row) {
  const auto expand = [&](int64_t expert) -> absl::StatusOr<Tensor> {
    ABSL_ASSIGN_OR_RETURN(const ExpandedMatrix expanded, floats.Expand(expansion, expert, client));
    if (row.form) row.form = expanded.form;
    row.notes = expanded.notes;
    return expanded.matrix;
  };
  const SafetensorsEntry& entry = floats.entries().at(expansion.name);
  row.bytes_after = entry.size_bytes;
  ABSL_ASSIGN_OR_RETURN(const Tensor first, expand(0));
  if (expansion.experts == 0) return OutputOf(expansion.name, first);
  const auto fill = [&expansion, first, expand](const auto& slot) -> absl::Status {
    ABSL_RETURN_IF_ERROR(slot.Write(0, first.bytes()));
    for (int64_t expert = 1; expert < expansion.experts; ++expert) {
      ABSL_ASSIGN_OR_RETURN(const Tensor part, expand(expert));
      ABSL_RETURN_IF_ERROR(slot.Write(expert * part.size_bytes(), part.bytes()));
    }
    return absl::OkStatus();
  };
  return Output{expansion.name, entry, fill};
}

}  // namespace

void Work::Expand(const Expansion& expansion, std::string reason) {
  Row& row = rows.emplace_back(Row{.name = expansion.name,
                                   .shape = floats->entries().at(expansion.name).shape,
                                   .bytes_before = expansion.stored_bytes(),
                                   .reason_to_keep = std::move(reason)});
  if (row.reason_to_keep.empty()) {
    row.form = expansion.form();
    if (expansion.transposed) std::swap(row.shape.back(), row.shape[row.shape.size() - 2]);
  }
  const int64_t matrix_bytes = expansion.rows() * expansion.form().k * SizeOf(expansion.dtype);
  const int64_t copies = 1 + (expansion.transposed ? 1 : 0) + (expansion.experts > 0 ? 2 : 0);
  Job job{.label = Quoted(expansion.name) + ": ",
          .shard = floats->ShardOf(expansion.name),
          .source_bytes = row.bytes_before,
          .memory_bytes =
              row.bytes_before / std::max<int64_t>(expansion.experts, 1) + copies * matrix_bytes,
          .header_bytes = SafetensorsStream::HeaderBytes(expansion.name, 3)};
  job.run = [view = floats.get(), &expansion,
             &row](const Clients* clients) -> absl::StatusOr<std::vector<Output>> {
    ABSL_ASSIGN_OR_RETURN(const Output output, RunExpansion(*view, expansion, clients->own, row));
    return std::vector{output};
  };
  jobs.push_back(std::move(job));
  needs_daemon = true;
}

absl::StatusOr<Work> PrepareDequantize(const Checkpoint& source, const std::string& from,
                                       std::optional<DType> dtype) {
  ABSL_ASSIGN_OR_RETURN(FloatView floats, FloatView::OfQuantized(source, from, dtype));
  Work work;
  work.floats = std::make_unique<FloatView>(std::move(floats));
  work.notes = work.floats->notes();
  std::vector<std::string> plain;
  std::vector<std::string> expanded;
  for (const auto& [name, entry] : work.floats->entries()) {
    (work.floats->Find(name) == nullptr ? plain : expanded).push_back(name);
  }
  std::ranges::stable_sort(plain, NaturalLess);
  std::ranges::stable_sort(expanded, NaturalLess);
  KeepAll(source, WithReasons(source, plain), work);
  for (const std::string& name : expanded) work.Expand(*work.floats->Find(name), "");
  return work;
}

}  // namespace quantd::checkpoint
