#include <algorithm>
#include <cstring>
#include <utility>

#include "formats/placement.h"
#include "formats/safetensors.h"
#include "formats/safetensors/file.h"
#include "formats/safetensors/header.h"
#include "formats/status.h"

namespace quantd {
namespace {

// Names the format of a file that starts with `start` and is not safetensors.
std::string_view Diagnose(std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    return "is a Git LFS pointer and not the file itself; fetch that with `git lfs pull`";
  }
  if (start.starts_with("GGUF")) return "is a GGUF file; use the model's safetensors files";
  if (start.starts_with("PK\x03\x04") ||
      (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5)) {
    return "is a PyTorch pickle or another archive, which quantd does not open; save it as "
           "safetensors";
  }
  if (start.size() <= kSafetensorsLengthBytes) {
    return "is truncated or empty: it is too short for a header; download or copy it again";
  }
  return "is not a safetensors file";
}

absl::StatusOr<std::string> ReadText(const File& file, int64_t offset, int64_t size) {
  std::string text(size, '\0');
  ABSL_RETURN_IF_ERROR(file.ReadAt(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::StatusOr<int64_t> ReadHeaderLength(const File& file) {
  ABSL_ASSIGN_OR_RETURN(const std::string start,
                        ReadText(file, 0, std::min<int64_t>(file.size(), 32)));
  uint64_t length = 0;
  if (start.size() > kSafetensorsLengthBytes && start[kSafetensorsLengthBytes] == '{') {
    std::memcpy(&length, start.data(), kSafetensorsLengthBytes);
  }
  if (length == 0 || length > kMaxSafetensorsHeaderBytes) {
    return InvalidArgument(Quoted(file.path()), " ", Diagnose(start));
  }
  if (std::cmp_greater(length, file.size() - kSafetensorsLengthBytes)) {
    return InvalidArgument(Quoted(file.path()), " is truncated: it ends within its header of ",
                           length, " bytes; download or copy it again");
  }
  return static_cast<int64_t>(length);
}

}  // namespace

absl::StatusOr<SafetensorsReader> SafetensorsReader::Open(const std::string& path,
                                                          Descriptor descriptor) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<File> file, File::OpenForReading(path));
  ABSL_ASSIGN_OR_RETURN(const int64_t length, ReadHeaderLength(*file));
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadText(*file, kSafetensorsLengthBytes, length));
  const int64_t data_start = kSafetensorsLengthBytes + length;
  absl::StatusOr<SafetensorsHeader> header =
      ParseSafetensorsHeader(text, file->size() - data_start);
  if (!header.ok()) return Prefixed(Quoted(path) + " ", header.status());
  if (descriptor == Descriptor::kOpenedForEachRead) file->CloseBetweenReads();
  SafetensorsReader reader;
  reader.file_ = std::move(file);
  reader.metadata_ = std::move(header->metadata);
  reader.entries_ = std::move(header->entries);
  for (auto& [name, entry] : reader.entries_) entry.offset += data_start;
  return reader;
}

absl::StatusOr<const SafetensorsEntry*> SafetensorsReader::Find(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found != entries_.end()) return &found->second;
  return absl::NotFoundError(absl::StrCat(Quoted(file_->path()), " has no tensor ", Quoted(name)));
}

absl::StatusOr<Tensor> SafetensorsReader::Read(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const SafetensorsEntry* entry, Find(name));
  return ReadPart(name, 0, entry->shape);
}

absl::StatusOr<Tensor> SafetensorsReader::ReadPart(std::string_view name, int64_t first,
                                                   Shape shape) const {
  ABSL_ASSIGN_OR_RETURN(const SafetensorsEntry* entry, Find(name));
  const std::string where = absl::StrCat(Quoted(name), " in ", Quoted(file_->path()));
  const std::optional<DType> dtype = entry->dtype();
  if (!dtype) {
    return InvalidArgument(where, " is ", entry->type, ", which quantd does not compute with");
  }
  absl::StatusOr<Tensor> tensor = PlacedTensor(*dtype, std::move(shape));
  if (!tensor.ok()) return Prefixed(where + ": ", tensor.status());
  ABSL_RETURN_IF_ERROR(ReadBytes(name, first * SizeOf(*dtype),
                                 {tensor->mutable_data<std::byte>(), tensor->bytes().size()}));
  return tensor;
}

absl::Status SafetensorsReader::ReadBytes(std::string_view name, int64_t offset,
                                          std::span<std::byte> bytes) const {
  ABSL_ASSIGN_OR_RETURN(const SafetensorsEntry* entry, Find(name));
  if (offset < 0 || std::ssize(bytes) > entry->size_bytes - offset) {
    return absl::OutOfRangeError(absl::StrCat(Quoted(name), " in ", Quoted(file_->path()),
                                              " has no ", bytes.size(), " bytes from ", offset));
  }
  return file_->ReadAt(entry->offset + offset, bytes);
}

}  // namespace quantd
