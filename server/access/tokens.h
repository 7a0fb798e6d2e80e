// Bearer tokens, and what each allows.

#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/engine/tenant.h"

namespace quantd::access {

enum class Role : uint8_t { kReadOnly, kReadWrite };

// What a caller may do.
struct Grant {
  Role role = Role::kReadOnly;
  std::string caller;                    // For the log: the token's name, or else its line.
  std::optional<engine::Tenant> tenant;  // If the token has any option.
};

// By Tenant::owner. An entry stays when its tokens go, since its buffers and calls may live on.
using Usages = std::map<std::string, engine::TenantUsage>;

// All that the daemon keeps of a token. Digests have one length, so comparing them tells nothing of
// a token's.
using TokenDigest = std::array<unsigned char, 32>;
TokenDigest DigestOf(std::string_view token);

class Tokens {
 public:
  // Each line is `read-only TOKEN [OPTION=VALUE...]`, the same with `read-write`, blank, or a
  // comment from `#`. A wrong line admits nobody. New tenants are added to `usages`.
  static Tokens Parse(std::string_view text, Usages& usages);

  // Names the first wrong line and quotes no token, or says that there is no token.
  const absl::Status& fault() const { return fault_; }
  // True if the text has wrong lines and names no role anywhere, and so is no token file at all.
  bool is_foreign() const { return is_foreign_; }

  // Null for an unknown token. Takes the same time whichever token matches.
  std::shared_ptr<const Grant> GrantOf(const TokenDigest& digest) const;
  // One for each owner.
  std::vector<engine::Tenant> Tenants() const;

 private:
  struct Entry {
    TokenDigest digest;
    std::shared_ptr<const Grant> grant;
  };

  std::vector<Entry> entries_;
  absl::Status fault_;
  bool is_foreign_ = false;
};

}  // namespace quantd::access
