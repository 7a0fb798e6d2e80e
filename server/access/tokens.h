// Bearer tokens, and what each allows.

#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace quantd::access {

enum class Role : uint8_t { kNone, kReadOnly, kReadWrite };

// All that the daemon keeps of a token. Digests have one length, so comparing them tells nothing of
// a token's.
using TokenDigest = std::array<unsigned char, 32>;
TokenDigest DigestOf(std::string_view token);

class Tokens {
 public:
  // Each line is `read-only TOKEN`, `read-write TOKEN`, blank, or a comment from `#`. A wrong line
  // admits nobody.
  static Tokens Parse(std::string_view text);

  // Names the first wrong line and quotes none of it, or says that there is no token.
  const absl::Status& fault() const { return fault_; }
  // True if the text has wrong lines and names no role anywhere, and so is no token file at all.
  bool is_foreign() const { return is_foreign_; }

  // Takes the same time whichever token matches, if any.
  Role RoleOf(const TokenDigest& digest) const;

 private:
  struct Entry {
    TokenDigest digest;
    Role role;
  };

  std::vector<Entry> entries_;
  absl::Status fault_;
  bool is_foreign_ = false;
};

}  // namespace quantd::access
