#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "formats/safetensors.h"
#include "formats/safetensors/file.h"
#include "formats/safetensors/header.h"
#include "formats/status.h"

namespace quantd {
namespace {

absl::Status CopyBytes(const File& from, const SafetensorsEntry& entry, File& to) {
  constexpr int64_t kChunkBytes = 1 << 20;
  std::vector<std::byte> chunk;
  for (int64_t done = 0; done < entry.size_bytes; done += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, entry.size_bytes - done));
    ABSL_RETURN_IF_ERROR(from.ReadAt(entry.offset + done, chunk));
    ABSL_RETURN_IF_ERROR(to.Append(chunk));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Create(const std::string& path,
                                                            SafetensorsMetadata metadata) {
  SafetensorsWriter writer;
  writer.path_ = path;
  writer.metadata_ = std::move(metadata);
  ABSL_ASSIGN_OR_RETURN(writer.spool_, File::CreateBeside(path));
  writer.spool_->Unlink();
  return writer;
}

absl::Status SafetensorsWriter::CheckName(const std::string& name) const {
  if (name != kSafetensorsMetadataKey && !parts_.contains(name)) return absl::OkStatus();
  return InvalidArgument("the name ", Quoted(name), " is already taken in ", Quoted(path_));
}

absl::Status SafetensorsWriter::Add(const std::string& name, const Tensor& tensor) {
  ABSL_RETURN_IF_ERROR(CheckName(name));
  const int64_t offset = spool_->size();
  ABSL_RETURN_IF_ERROR(spool_->Append(tensor.bytes()));
  const std::string type(SafetensorsTypeName(tensor.dtype()));
  parts_[name] = {{type, tensor.shape(), offset, tensor.size_bytes()}, spool_};
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Copy(const SafetensorsReader& source, const std::string& name) {
  ABSL_RETURN_IF_ERROR(CheckName(name));
  ABSL_ASSIGN_OR_RETURN(const SafetensorsEntry* entry, source.Find(name));
  parts_[name] = {*entry, source.file_};
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Commit(bool durable) {
  // Wide types come first, which aligns every tensor for readers that map the file.
  std::vector<std::pair<std::string, Part>> parts(parts_.begin(), parts_.end());
  std::ranges::stable_sort(parts, std::greater(), [](const auto& named) {
    return SafetensorsTypeBits(named.second.entry.type);
  });
  SafetensorsHeader header{.metadata = metadata_};
  int64_t offset = 0;
  for (const auto& [name, part] : parts) {
    header.entries[name] = {part.entry.type, part.entry.shape, offset, part.entry.size_bytes};
    offset += part.entry.size_bytes;
  }
  const absl::StatusOr<std::string> text = FormatSafetensorsHeader(header);
  if (!text.ok()) return Prefixed(Quoted(path_) + " ", text.status());

  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, File::CreateBeside(path_));
  const uint64_t length = text->size();
  ABSL_RETURN_IF_ERROR(file->Append(std::as_bytes(std::span(&length, 1))));
  ABSL_RETURN_IF_ERROR(file->Append(std::as_bytes(std::span(*text))));
  for (const auto& [name, part] : parts) {
    ABSL_RETURN_IF_ERROR(CopyBytes(*part.source, part.entry, *file));
  }
  return file->Publish(durable);
}

}  // namespace quantd
