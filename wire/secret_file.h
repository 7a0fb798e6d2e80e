// Reading tokens, keys and certificates, for both ends of a call.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/safetensors/file.h"
#include "formats/status.h"

namespace quantd {

// All of a small file; nothing if `path` is empty. A failure's message starts with `option`.
inline absl::StatusOr<std::string> ReadSecretFile(std::string_view option,
                                                  const std::string& path) {
  constexpr int64_t kMaxBytes = 4 << 20;
  if (path.empty()) return "";
  const auto file = File::OpenForReading(path);
  if (!file.ok()) return InvalidArgument(option, ": ", file.status().message());
  if ((*file)->size() > kMaxBytes) {
    return InvalidArgument(option, ": ", Quoted(path), " is too large to be the right file");
  }
  std::string text((*file)->size(), '\0');
  const absl::Status status = (*file)->ReadAt(0, std::as_writable_bytes(std::span(text)));
  if (!status.ok()) return InvalidArgument(option, ": ", status.message());
  return text;
}

}  // namespace quantd
