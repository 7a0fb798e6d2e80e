// The files that decide who may call the daemon.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/access/tls_identity.h"
#include "server/access/tokens.h"

namespace grpc {
class ServerCredentials;
namespace experimental {
class InMemoryCertificateProvider;
}  // namespace experimental
}  // namespace grpc

namespace quantd::access {

// Paths, each from the flag of the same name. An empty one is not in use.
struct CredentialFiles {
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;

  bool identify_callers() const { return !tls_client_ca.empty() || !token_file.empty(); }
};

// Thread-safe, but for Reload, which one thread calls.
class Credentials {
 public:
  // Fails, naming the flag, if a file cannot be read or used.
  static absl::StatusOr<std::unique_ptr<Credentials>> Load(const CredentialFiles& files);

  // Takes up the files that have changed. A file of tokens or authorities that is emptied or
  // removed admits nobody, and neither does a wrong line. While a file cannot be read or is of
  // another kind, what it held before stays in force. Each fault is logged and counted once.
  void Reload();

  // For the gRPC port. New connections follow reloads.
  std::shared_ptr<grpc::ServerCredentials> ForGrpc() const;
  // The same for another server, if TLS is on. `context` must not outlive this.
  void ConfigureTls(SSL_CTX& context) const;
  const CredentialFiles& files() const { return files_; }

  // What to keep of the token that a caller shows; nothing if there is none, or no use for one.
  std::optional<TokenDigest> Remember(std::string_view token) const;
  // What that caller may do now; null if nothing. Without a token file, everything.
  std::shared_ptr<const Grant> GrantOf(const std::optional<TokenDigest>& token) const;
  // Those whom the token file admits now.
  std::vector<engine::Tenant> Tenants() const;

  // Whether --tls-client-ca has lost all its certificates. Then no caller has a grant.
  bool trusts_no_authority() const { return trusts_no_authority_; }

  // In seconds since 1970; 0 without TLS.
  int64_t certificate_expiry() const { return certificate_expiry_; }
  int64_t reload_failures() const { return reload_failures_; }

 private:
  // Of a set of files: the digest of what is in force, and why the last look at them failed.
  struct Loaded {
    TokenDigest digest{};
    absl::Status failure;
  };

  explicit Credentials(CredentialFiles files) : files_(std::move(files)) {}

  // Each returns whether anything has changed.
  absl::StatusOr<bool> LoadTls();
  absl::StatusOr<bool> LoadTokens();
  void Report(std::string_view what, const absl::StatusOr<bool>& changed, Loaded& loaded);

  const CredentialFiles files_;
  std::shared_ptr<grpc::experimental::InMemoryCertificateProvider> provider_;
  Loaded loaded_tls_;
  Loaded loaded_tokens_;
  Usages usages_;
  const Grant anonymous_{Role::kReadWrite, "anonymous"};
  mutable std::mutex mutex_;  // Guards the next two.
  Tokens tokens_;
  TlsIdentity identity_;
  std::atomic<bool> trusts_no_authority_ = false;
  std::atomic<int64_t> certificate_expiry_ = 0;
  std::atomic<int64_t> reload_failures_ = 0;
};

}  // namespace quantd::access
