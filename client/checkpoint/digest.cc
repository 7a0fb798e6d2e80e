#include "client/checkpoint/digest.h"

#include <openssl/sha.h>

#include <array>

#include "absl/strings/escaping.h"

namespace quantd::checkpoint {

std::string Digest(std::string_view bytes) {
  constexpr size_t kKeptBytes = 8;
  std::array<unsigned char, SHA256_DIGEST_LENGTH> sum{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), sum.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(sum.data()), kKeptBytes});
}

}  // namespace quantd::checkpoint
