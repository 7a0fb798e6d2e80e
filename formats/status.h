// Helpers for refusals. A message names the field, its value and the remedy.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"  // IWYU pragma: export
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace quantd {

template <typename... Parts>
absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts `prefix`, usually the path to a field such as "sources[2].", before a failure's message.
inline absl::Status Prefixed(std::string_view prefix, const absl::Status& status) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(prefix, status.message()));
}

// A caller's text for a message or a log line: quoted, on one line, and cut short if long.
inline std::string Quoted(std::string_view text) {
  constexpr size_t kMaxBytes = 200;
  size_t size = text.size() < kMaxBytes ? text.size() : kMaxBytes;
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;  // Whole UTF-8.
  return absl::StrCat("\"", absl::Utf8SafeCEscape(text.substr(0, size)),
                      size < text.size() ? "\"..." : "\"");
}

}  // namespace quantd
