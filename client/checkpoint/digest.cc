#include "client/checkpoint/digest.h"

#include <algorithm>
#include <span>

#include "formats/status.h"
#include "server/store/weight.h"

namespace quantd::checkpoint {

std::string Digest(std::string_view bytes) {
  constexpr size_t kDigits = 16;
  return store::Digest(bytes).substr(0, kDigits);
}

absl::StatusOr<std::string> DigestOfStart(const Checkpoint& source, const std::string& tensor) {
  constexpr int64_t kStartBytes = 4096;
  std::string start(std::min(source.entries().at(tensor).size_bytes, kStartBytes), '\0');
  ABSL_RETURN_IF_ERROR(
      source.ReaderOf(tensor).ReadBytes(tensor, 0, std::as_writable_bytes(std::span(start))));
  return Digest(start);
}

}  // namespace quantd::checkpoint
