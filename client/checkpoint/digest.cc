#include "client/checkpoint/digest.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <span>

#include "absl/strings/escaping.h"
#include "formats/status.h"

namespace quantd::checkpoint {

std::string Digest(std::string_view bytes) {
  constexpr size_t kKeptBytes = 8;
  std::array<unsigned char, SHA256_DIGEST_LENGTH> sum{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), sum.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(sum.data()), kKeptBytes});
}

absl::StatusOr<std::string> DigestOfStart(const Checkpoint& source, const std::string& tensor) {
  constexpr int64_t kStartBytes = 4096;
  std::string start(std::min(source.entries().at(tensor).size_bytes, kStartBytes), '\0');
  ABSL_RETURN_IF_ERROR(
      source.ReaderOf(tensor).ReadBytes(tensor, 0, std::as_writable_bytes(std::span(start))));
  return Digest(start);
}

}  // namespace quantd::checkpoint
