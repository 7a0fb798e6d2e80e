#include "formats/safetensors/stream.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "formats/safetensors/file.h"
#include "formats/safetensors/header.h"
#include "formats/status.h"

namespace quantd {
namespace {

constexpr int64_t kAlignment = 8;
constexpr int64_t kChunkBytes = 1 << 20;

// As a JSON string, with the comma or colon after it.
int64_t QuotedBytes(std::string_view text) {
  const auto is_escaped = [](unsigned char c) { return c < 0x20 || c == '"' || c == '\\'; };
  return std::ssize(text) + 5 * std::ranges::count_if(text, is_escaped) + 3;
}

}  // namespace

absl::Status SafetensorsStream::Slot::Write(int64_t offset,
                                            std::span<const std::byte> bytes) const {
  CHECK(offset >= 0 && std::ssize(bytes) <= size_ - offset);
  ABSL_RETURN_IF_ERROR(file_->WriteAt(start_ + offset, bytes));
  if (durable_ && std::ssize(bytes) >= kChunkBytes) {
    file_->StartWriteback(start_ + offset, std::ssize(bytes));
  }
  return absl::OkStatus();
}

int64_t SafetensorsStream::HeaderBytes(std::string_view name, size_t rank) {
  constexpr std::string_view kFrame = R"({"data_offsets":[],"dtype":"F8_E4M3FNUZ","shape":[]},)";
  constexpr int64_t kNumberBytes = 16;  // Up to a petabyte, and a comma.
  return QuotedBytes(name) + std::ssize(kFrame) + kNumberBytes * static_cast<int64_t>(rank + 2);
}

absl::StatusOr<SafetensorsStream> SafetensorsStream::Create(const std::string& path,
                                                            SafetensorsMetadata metadata,
                                                            int64_t header_bytes, bool durable) {
  header_bytes += HeaderBytes(kSafetensorsMetadataKey, 0);
  for (const auto& [key, value] : metadata) header_bytes += QuotedBytes(key) + QuotedBytes(value);
  SafetensorsStream stream;
  ABSL_ASSIGN_OR_RETURN(stream.file_, File::CreateBeside(path));
  stream.metadata_ = std::move(metadata);
  stream.durable_ = durable;
  stream.data_start_ =
      kSafetensorsLengthBytes +
      std::min<int64_t>(RoundUp(header_bytes, kAlignment), kMaxSafetensorsHeaderBytes);
  return stream;
}

absl::StatusOr<SafetensorsStream::Slot> SafetensorsStream::Reserve(const std::string& name,
                                                                   SafetensorsEntry entry) {
  if (name == kSafetensorsMetadataKey || placed_.contains(name) || spooled_.contains(name)) {
    return InvalidArgument("the name ", Quoted(name), " is already taken in ",
                           Quoted(file_->path()));
  }
  const bool waits = entry.size_bytes % kAlignment != 0;
  if (waits && spool_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(spool_, File::CreateBeside(file_->path()));
    spool_->Unlink();
  }
  int64_t& end = waits ? spooled_bytes_ : placed_bytes_;
  entry.offset = std::exchange(end, end + entry.size_bytes);
  Slot slot;
  slot.file_ = waits ? spool_.get() : file_.get();
  slot.start_ = entry.offset + (waits ? 0 : data_start_);
  slot.size_ = entry.size_bytes;
  slot.durable_ = durable_ && !waits;
  (waits ? spooled_ : placed_).emplace(name, std::move(entry));
  return slot;
}

absl::Status SafetensorsStream::Commit() {
  SafetensorsHeader header{.metadata = metadata_, .entries = placed_};
  std::vector<std::pair<std::string, SafetensorsEntry>> last(spooled_.begin(), spooled_.end());
  std::ranges::stable_sort(last, std::greater(), [](const auto& named) {
    return SafetensorsTypeBits(named.second.type);
  });
  int64_t end = placed_bytes_;
  std::vector<std::byte> chunk;
  for (const auto& [name, entry] : last) {
    (header.entries[name] = entry).offset = end;
    for (int64_t done = 0; done < entry.size_bytes; done += kChunkBytes) {
      chunk.resize(std::min(kChunkBytes, entry.size_bytes - done));
      ABSL_RETURN_IF_ERROR(spool_->ReadAt(entry.offset + done, chunk));
      ABSL_RETURN_IF_ERROR(file_->WriteAt(data_start_ + end + done, chunk));
    }
    end += entry.size_bytes;
  }
  absl::StatusOr<std::string> text = FormatSafetensorsHeader(header);
  if (!text.ok()) return Prefixed(Quoted(file_->path()) + " ", text.status());
  const uint64_t length = data_start_ - kSafetensorsLengthBytes;
  if (text->size() > length) {
    return absl::InternalError(absl::StrCat("the header of ", Quoted(file_->path()), " takes ",
                                            text->size(), " bytes, but has room for ", length));
  }
  text->resize(length, ' ');
  ABSL_RETURN_IF_ERROR(file_->WriteAt(0, std::as_bytes(std::span(&length, 1))));
  ABSL_RETURN_IF_ERROR(file_->WriteAt(kSafetensorsLengthBytes, std::as_bytes(std::span(*text))));
  return file_->Publish(durable_);
}

}  // namespace quantd
