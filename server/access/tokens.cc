#include "server/access/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/status.h"

namespace quantd::access {
namespace {

constexpr size_t kMinTokenBytes = 16;

}  // namespace

TokenDigest DigestOf(std::string_view token) {
  TokenDigest digest;
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

Tokens Tokens::Parse(std::string_view text) {
  Tokens tokens;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(absl::StripPrefix(text, "\uFEFF"), '\n')) {
    ++number;
    const std::vector<std::string_view> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    const bool alone = words.size() == 2 || (words.size() > 2 && words[2].starts_with('#'));
    if (!alone || (words[0] != "read-only" && words[0] != "read-write")) {
      tokens.fault_.Update(
          InvalidArgument("line ", number, " is not `read-only TOKEN` or `read-write TOKEN`"));
      continue;
    }
    if (words[1].size() < kMinTokenBytes || !std::ranges::all_of(words[1], absl::ascii_isgraph)) {
      tokens.fault_.Update(
          InvalidArgument("the token on line ", number, " needs at least ", kMinTokenBytes,
                          " characters, all ASCII; `openssl rand -hex 32` makes a good one"));
      continue;
    }
    tokens.entries_.push_back(
        {DigestOf(words[1]), words[0] == "read-only" ? Role::kReadOnly : Role::kReadWrite});
  }
  tokens.is_foreign_ = !tokens.fault_.ok() && !absl::StrContains(text, "read-");
  if (tokens.entries_.empty()) {
    tokens.fault_.Update(
        InvalidArgument("there is no token, so nobody may call; add a line `read-write TOKEN`"));
  }
  return tokens;
}

Role Tokens::RoleOf(const TokenDigest& digest) const {
  int role = 0;
  for (const Entry& entry : entries_) {
    const int matches = CRYPTO_memcmp(entry.digest.data(), digest.data(), digest.size()) == 0;
    role = std::max(role, matches * static_cast<int>(entry.role));
  }
  return static_cast<Role>(role);
}

}  // namespace quantd::access
