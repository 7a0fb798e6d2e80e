#include "server/access/credentials.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "formats/status.h"
#include "server/log.h"
#include "wire/secret_file.h"

namespace quantd::access {
namespace {

// Whether a file that says who may call has been removed, or holds only blank lines and comments.
// An editor may empty it for a moment while it saves, so this checks twice.
bool IsWithdrawn(const std::string& path) {
  constexpr std::chrono::milliseconds kRewriteTime(50);
  const auto is_void = [&] {
    std::error_code error;
    if (!std::filesystem::exists(path, error)) return !error;
    const absl::StatusOr<std::string> text = ReadSecretFile("", path);
    if (!text.ok()) return false;
    const std::vector<std::string_view> lines = absl::StrSplit(*text, '\n');
    return std::ranges::all_of(lines, [](std::string_view line) {
      line = absl::StripLeadingAsciiWhitespace(line);
      return line.empty() || line.starts_with('#');
    });
  };
  if (path.empty() || !is_void()) return false;
  std::this_thread::sleep_for(kRewriteTime);
  return is_void();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Credentials>> Credentials::Load(const CredentialFiles& files) {
  if (files.tls_cert.empty() != files.tls_key.empty()) {
    return InvalidArgument("--tls-cert and --tls-key go together; give both");
  }
  if (files.tls_cert.empty() && !files.tls_client_ca.empty()) {
    return InvalidArgument("--tls-client-ca needs TLS; give --tls-cert and --tls-key too");
  }
  std::unique_ptr<Credentials> credentials(new Credentials(files));
  ABSL_RETURN_IF_ERROR(credentials->LoadTls().status());
  ABSL_RETURN_IF_ERROR(credentials->LoadTokens().status());
  return credentials;
}

// gRPC can watch files itself, but it takes up a key that does not fit its certificate, as happens
// between the two writes of a renewal, and tells nobody.
absl::StatusOr<bool> Credentials::LoadTls() {
  if (files_.tls_cert.empty()) return false;
  // gRPC cannot be given an empty list of authorities, so GrantOf refuses in its place.
  if (IsWithdrawn(files_.tls_client_ca)) {
    trusts_no_authority_ = true;
    loaded_tls_.digest = {};
  }
  ABSL_ASSIGN_OR_RETURN(const std::string chain, ReadSecretFile("--tls-cert", files_.tls_cert));
  ABSL_ASSIGN_OR_RETURN(const std::string key, ReadSecretFile("--tls-key", files_.tls_key));
  ABSL_ASSIGN_OR_RETURN(const std::string roots,
                        ReadSecretFile("--tls-client-ca", files_.tls_client_ca));
  const TokenDigest digest = DigestOf(absl::StrCat(chain, "|", key, "|", roots));
  if (digest == loaded_tls_.digest) return false;

  ABSL_ASSIGN_OR_RETURN(
      TlsIdentity identity,
      TlsIdentity::Parse(chain, key, files_.tls_client_ca.empty() ? nullptr : &roots));
  if (!provider_) provider_ = std::make_shared<grpc::experimental::InMemoryCertificateProvider>();
  if (!files_.tls_client_ca.empty()) {
    ABSL_RETURN_IF_ERROR(provider_->UpdateRoot(roots));
  }
  ABSL_RETURN_IF_ERROR(provider_->UpdateIdentityKeyCertPair(
      std::vector<grpc::experimental::IdentityKeyOrSignerCertPair>{{key, chain}}));
  certificate_expiry_ = identity.expiry();
  {
    const std::scoped_lock lock(mutex_);
    identity_ = std::move(identity);
  }
  loaded_tls_.digest = digest;
  trusts_no_authority_ = false;
  return true;
}

absl::StatusOr<bool> Credentials::LoadTokens() {
  if (files_.token_file.empty()) return false;
  const bool is_withdrawn = IsWithdrawn(files_.token_file);
  const absl::StatusOr<std::string> text = ReadSecretFile("--token-file", files_.token_file);
  if (!text.ok() && !is_withdrawn) return text.status();
  const Tokens tokens = Tokens::Parse(text.value_or(""), usages_);
  if (!tokens.is_foreign()) {
    const std::scoped_lock lock(mutex_);
    tokens_ = tokens;
  }
  const TokenDigest digest = DigestOf(text.value_or(""));
  const bool has_changed = std::exchange(loaded_tokens_.digest, digest) != digest;
  ABSL_RETURN_IF_ERROR(text.status());
  ABSL_RETURN_IF_ERROR(Prefixed("--token-file: ", tokens.fault()));
  return has_changed;
}

void Credentials::Reload() {
  Report("certificates", LoadTls(), loaded_tls_);
  Report("tokens", LoadTokens(), loaded_tokens_);
}

void Credentials::Report(std::string_view what, const absl::StatusOr<bool>& changed,
                         Loaded& loaded) {
  if (changed.value_or(false)) Log(LogLevel::kInfo, "reloaded", {{"what", what}});
  if (!changed.ok() && changed.status() != loaded.failure) {
    ++reload_failures_;
    Log(LogLevel::kError, "reload_failed",
        {{"what", what}, {"message", changed.status().message()}});
  }
  loaded.failure = changed.status();
}

std::shared_ptr<grpc::ServerCredentials> Credentials::ForGrpc() const {
  if (!provider_) return grpc::InsecureServerCredentials();
  auto options = grpc::experimental::TlsServerCredentialsOptions::Create(provider_).value();
  if (!files_.tls_client_ca.empty()) {
    options.set_root_certificate_provider(provider_);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

void Credentials::ConfigureTls(SSL_CTX& context) const {
  const auto choose = [](SSL* connection, void* self) {
    const auto& credentials = *static_cast<const Credentials*>(self);
    std::unique_lock lock(credentials.mutex_);
    const TlsIdentity identity = credentials.identity_;
    lock.unlock();
    return identity.ApplyTo(*connection) ? 1 : 0;
  };
  SSL_CTX_set_cert_cb(&context, choose, const_cast<Credentials*>(this));
  // A resumed session would not be checked against the present authorities.
  SSL_CTX_set_session_cache_mode(&context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_options(&context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_num_tickets(&context, 0);
  if (files_.tls_client_ca.empty()) return;
  SSL_CTX_set_verify(&context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
}

std::optional<TokenDigest> Credentials::Remember(std::string_view token) const {
  if (files_.token_file.empty() || token.empty()) return std::nullopt;
  return DigestOf(token);
}

std::shared_ptr<const Grant> Credentials::GrantOf(const std::optional<TokenDigest>& token) const {
  if (trusts_no_authority_) return nullptr;
  // A shared_ptr without an owner, so that concurrent calls do not contend on a reference count.
  if (files_.token_file.empty()) return {std::shared_ptr<void>(), &anonymous_};
  const std::scoped_lock lock(mutex_);
  return token ? tokens_.GrantOf(*token) : nullptr;
}

std::vector<engine::Tenant> Credentials::Tenants() const {
  const std::scoped_lock lock(mutex_);
  return tokens_.Tenants();
}

}  // namespace quantd::access
