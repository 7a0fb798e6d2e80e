// Bearer tokens, and what each allows.

#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::access {

enum class Role : uint8_t { kNone, kReadOnly, kReadWrite };

// All that the daemon keeps of a token. Digests have one length, so comparing them tells nothing of
// a token's.
using TokenDigest = std::array<unsigned char, 32>;
TokenDigest DigestOf(std::string_view token);

class Tokens {
 public:
  // Each line is `read-only TOKEN`, `read-write TOKEN`, blank, or a comment from `#`. A failure
  // names the line and quotes none of it.
  static absl::StatusOr<Tokens> Parse(std::string_view text);

  // Takes the same time whichever token matches, if any.
  Role RoleOf(const TokenDigest& digest) const;

 private:
  struct Entry {
    TokenDigest digest;
    Role role;
  };

  std::vector<Entry> entries_;
};

}  // namespace quantd::access
