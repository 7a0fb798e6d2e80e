#include "server/store/weight.h"

#include <openssl/sha.h>

#include <array>

#include "absl/strings/escaping.h"

namespace quantd::store {

std::string Digest(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

std::string IdFor(std::string_view name, std::string_view random_id) {
  std::string id(random_id);
  return name.empty() ? id : id.replace(0, kNameDigits, Digest(name), 0, kNameDigits);
}

std::string LastIdOf(const WeightInfo& info) {
  const bool follows_name = !info.name.empty() && info.id == IdFor(info.name, info.id);
  return follows_name ? IdFor(info.name, std::string(info.id.size(), 'f')) : info.id;
}

}  // namespace quantd::store
