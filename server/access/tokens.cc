#include "server/access/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/status.h"
#include "server/access/parse_size.h"

namespace quantd::access {
namespace {

constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxCallerBytes = 64;

// Names have no colon, so none can be mistaken for a default such as "line:3".
bool IsCallerName(std::string_view text) {
  return !text.empty() && text.size() <= kMaxCallerBytes && std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._-@/", c);
  });
}

// A failure's message follows the number of the line.
absl::Status SetOption(std::string_view word, engine::Tenant& tenant) {
  const auto [key, value] =
      std::pair<std::string_view, std::string_view>(absl::StrSplit(word, absl::MaxSplits('=', 1)));
  const auto check = [&](bool is_right, std::string_view remedy) {
    return is_right ? absl::OkStatus() : InvalidArgument(key, " is ", Quoted(value), "; ", remedy);
  };
  const auto set_size = [&](std::optional<int64_t>& bytes) {
    bytes = ParseSize(std::string(value));
    return check(*bytes >= 0 && *bytes <= kMaxSizeBytes, "use a size such as 512MiB");
  };
  if (key == "name") {
    tenant.name = value;
    return check(IsCallerName(value),
                 absl::StrCat("use 1 to ", kMaxCallerBytes, " of A-Z, a-z, 0-9 and ._-@/"));
  }
  if (key == "prefix") {
    tenant.prefix = value;
    return check(!value.empty() && !value.starts_with('"') && !value.starts_with('\''),
                 "write the start of the names without quotes, such as prefix=team-a/");
  }
  if (key == "max-buffer-bytes") return set_size(tenant.max_buffer_bytes);
  if (key == "max-weight-bytes") return set_size(tenant.max_weight_bytes);
  if (key == "max-queue") {
    return check(absl::SimpleAtoi(value, &tenant.max_queue.emplace()) && *tenant.max_queue >= 0,
                 "use a number of calls from 0");
  }
  // Not quoted, since it may be a part of the token.
  return InvalidArgument(
      "a word after the token is no option; use name=, prefix=, max-buffer-bytes=, "
      "max-weight-bytes= or max-queue=");
}

// `words` are those of the line `number`, without its comment.
absl::StatusOr<Grant> ParseGrant(std::span<const std::string_view> words, int number) {
  if (words.size() < 2 || (words[0] != "read-only" && words[0] != "read-write")) {
    return InvalidArgument("line ", number, " is not `read-only TOKEN` or `read-write TOKEN`");
  }
  const std::string_view token = words[1];
  if (token.size() < kMinTokenBytes || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return InvalidArgument("the token on line ", number, " needs at least ", kMinTokenBytes,
                           " characters, all ASCII; `openssl rand -hex 32` makes a good one");
  }
  // As when a template fills in an empty variable. The option would become a token without it.
  for (const std::string_view option :
       {"name=", "prefix=", "max-buffer-bytes=", "max-weight-bytes=", "max-queue="}) {
    if (!token.starts_with(option)) continue;
    return InvalidArgument("line ", number, " has ", option, " in place of its token; add one");
  }
  Grant grant{words[0] == "read-only" ? Role::kReadOnly : Role::kReadWrite,
              absl::StrCat("line:", number)};
  if (words.size() == 2) return grant;

  engine::Tenant& tenant = grant.tenant.emplace();
  std::set<std::string_view> keys;
  for (const std::string_view word : words.subspan(2)) {
    ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("on line ", number, ", "), SetOption(word, tenant)));
    if (const std::string_view key = word.substr(0, word.find('=')); !keys.insert(key).second) {
      return InvalidArgument("line ", number, " has ", key, " twice; keep one");
    }
  }
  if (tenant.name.empty()) {
    // Unlike the line number, this stays the same when the file is edited.
    const TokenDigest mark = DigestOf(absl::StrCat("owner ", token));
    tenant.owner =
        "token:" + absl::BytesToHexString({reinterpret_cast<const char*>(mark.data()), 8});
    tenant.name = grant.caller;
  } else {
    grant.caller = tenant.owner = tenant.name;
  }
  return grant;
}

}  // namespace

TokenDigest DigestOf(std::string_view token) {
  TokenDigest digest;
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

Tokens Tokens::Parse(std::string_view text, Usages& usages) {
  Tokens tokens;
  std::map<TokenDigest, std::optional<Grant>> grants;  // Nothing where two lines disagree.
  int number = 0;
  for (const std::string_view line : absl::StrSplit(absl::StripPrefix(text, "\uFEFF"), '\n')) {
    ++number;
    std::vector<std::string_view> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    // A token may start with # itself.
    words.erase(std::find_if(words.begin() + std::min<size_t>(words.size(), 2), words.end(),
                             [](std::string_view word) { return word.starts_with('#'); }),
                words.end());
    const absl::StatusOr<Grant> grant = ParseGrant(words, number);
    tokens.fault_.Update(grant.status());
    if (!grant.ok()) continue;
    const auto [place, is_new] = grants.emplace(DigestOf(words[1]), *grant);
    std::optional<Grant>& first = place->second;
    if (is_new || !first) continue;
    first->role = std::max(first->role, grant->role);
    if (first->tenant || grant->tenant) {
      tokens.fault_.Update(InvalidArgument(
          "line ", number,
          " repeats an earlier token, and one of the two has options; keep one line"));
      first.reset();
    }
  }
  for (auto& [digest, grant] : grants) {
    if (!grant) continue;
    if (grant->tenant) grant->tenant->usage = &usages[grant->tenant->owner];
    tokens.entries_.push_back({digest, std::make_shared<const Grant>(*std::move(grant))});
  }
  tokens.is_foreign_ = !tokens.fault_.ok() && !absl::StrContains(text, "read-");
  if (tokens.entries_.empty()) {
    tokens.fault_.Update(
        InvalidArgument("there is no token, so nobody may call; add a line `read-write TOKEN`"));
  }
  return tokens;
}

std::shared_ptr<const Grant> Tokens::GrantOf(const TokenDigest& digest) const {
  size_t found = 0;  // Counted from 1.
  for (size_t i = 0; i < entries_.size(); ++i) {
    const bool matches =
        CRYPTO_memcmp(entries_[i].digest.data(), digest.data(), digest.size()) == 0;
    found |= matches * (i + 1);
  }
  return found == 0 ? nullptr : entries_[found - 1].grant;
}

std::vector<engine::Tenant> Tokens::Tenants() const {
  std::vector<engine::Tenant> tenants;
  std::set<std::string_view> owners;
  for (const Entry& entry : entries_) {
    const std::optional<engine::Tenant>& tenant = entry.grant->tenant;
    if (tenant && owners.insert(tenant->owner).second) tenants.push_back(*tenant);
  }
  return tenants;
}

}  // namespace quantd::access
