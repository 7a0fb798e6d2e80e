#include "client/checkpoint/work.h"

#include <algorithm>
#include <utility>

#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

constexpr int64_t kCopyChunkBytes = 2 << 20;

absl::Status CopyBytes(const SafetensorsReader& reader, const std::string& name, int64_t size,
                       const SafetensorsStream::Slot& slot) {
  std::vector<std::byte> chunk;
  for (int64_t done = 0; done < size; done += kCopyChunkBytes) {
    chunk.resize(std::min(kCopyChunkBytes, size - done));
    ABSL_RETURN_IF_ERROR(reader.ReadBytes(name, done, chunk));
    ABSL_RETURN_IF_ERROR(slot.Write(done, chunk));
  }
  return absl::OkStatus();
}

}  // namespace

void Work::Keep(const Checkpoint& source, const std::string& name, std::string reason) {
  const SafetensorsEntry& entry = source.entries().at(name);
  rows.push_back({.name = name,
                  .shape = entry.shape,
                  .bytes_before = entry.size_bytes,
                  .bytes_after = entry.size_bytes,
                  .reason_to_keep = std::move(reason)});
  const Output output{name, entry, [&source, name, size = entry.size_bytes](const auto& slot) {
                        return CopyBytes(source.ReaderOf(name), name, size, slot);
                      }};
  jobs.push_back({.shard = source.ShardOf(name),
                  .source_bytes = entry.size_bytes,
                  .memory_bytes = std::min(entry.size_bytes, kCopyChunkBytes),
                  .header_bytes = SafetensorsStream::HeaderBytes(name, entry.shape.size()),
                  .run = [output](const Clients&) { return std::vector{output}; }});
}

int64_t LayerHeaderBytes(std::string_view layer) {
  constexpr int64_t kMaxTensors = 5;
  return kMaxTensors *
         SafetensorsStream::HeaderBytes(TensorName(layer, "weight_scale_swizzled"), 3);
}

void AddPacked(const std::string& layer, const Quantized& matrix, const TensorMap& tensors,
               Row& row, std::vector<Output>& outputs) {
  row.form = FormOf(matrix);
  for (const auto& [part, tensor] : tensors) {
    outputs.push_back(OutputOf(TensorName(layer, part), tensor));
    row.bytes_after += tensor.size_bytes();
  }
}

std::string WhyPlain(const Checkpoint& source, const Architecture& architecture,
                     const std::string& name) {
  std::string reason = ReasonToKeep(name, ListMatrices(source.entries(), name, architecture));
  return reason.empty() ? "not quantized in the input" : reason;
}

}  // namespace quantd::checkpoint
