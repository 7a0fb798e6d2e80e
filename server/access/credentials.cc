#include "server/access/credentials.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <filesystem>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "formats/status.h"
#include "server/log.h"
#include "wire/secret_file.h"

namespace quantd::access {
namespace {

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

auto OpenText(const std::string& text) {
  return std::unique_ptr<BIO, decltype(&BIO_free)>(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
}

// The first certificate of `pem`, if all of them are whole.
absl::StatusOr<Certificate> ParseCertificates(std::string_view flag, const std::string& pem) {
  const absl::Cleanup clear = ERR_clear_error;
  const auto text = OpenText(pem);
  const auto next = [&] {
    return Certificate(PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr), X509_free);
  };
  Certificate first = next();
  while (first && next()) continue;
  if (first && ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE) return first;
  return InvalidArgument(flag, " holds no whole certificates; use a PEM file");
}

absl::Status CheckKey(const std::string& pem, const X509& certificate) {
  const absl::Cleanup clear = ERR_clear_error;
  pem_password_cb* no_password = [](char*, int, int, void*) { return -1; };
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(OpenText(pem).get(), nullptr, no_password, nullptr), EVP_PKEY_free);
  if (!key) return InvalidArgument("--tls-key holds no key; use a PEM file without a password");
  if (X509_check_private_key(&certificate, key.get()) == 1) return absl::OkStatus();
  return InvalidArgument("--tls-key is not the key of the first certificate in --tls-cert");
}

int64_t ExpiryOf(const X509& certificate) {
  std::tm time{};
  return ASN1_TIME_to_tm(X509_get0_notAfter(&certificate), &time) == 1 ? timegm(&time) : 0;
}

// Whether a file that says who may call has been removed, or holds only blank lines and comments.
// An editor leaves it so for a moment, hence the second look.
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

  ABSL_ASSIGN_OR_RETURN(const Certificate certificate, ParseCertificates("--tls-cert", chain));
  ABSL_RETURN_IF_ERROR(CheckKey(key, *certificate));
  if (!provider_) provider_ = std::make_shared<grpc::experimental::InMemoryCertificateProvider>();
  if (!files_.tls_client_ca.empty()) {
    ABSL_RETURN_IF_ERROR(ParseCertificates("--tls-client-ca", roots).status());
    ABSL_RETURN_IF_ERROR(provider_->UpdateRoot(roots));
  }
  ABSL_RETURN_IF_ERROR(provider_->UpdateIdentityKeyCertPair(
      std::vector<grpc::experimental::IdentityKeyOrSignerCertPair>{{key, chain}}));
  certificate_expiry_ = ExpiryOf(*certificate);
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

std::optional<TokenDigest> Credentials::Remember(std::string_view token) const {
  if (files_.token_file.empty() || token.empty()) return std::nullopt;
  return DigestOf(token);
}

std::shared_ptr<const Grant> Credentials::GrantOf(const std::optional<TokenDigest>& token) const {
  if (trusts_no_authority_) return nullptr;
  // It has no owner, and so no count of references for calls to contend for.
  if (files_.token_file.empty()) return {std::shared_ptr<void>(), &anonymous_};
  const std::scoped_lock lock(mutex_);
  return token ? tokens_.GrantOf(*token) : nullptr;
}

std::vector<engine::Tenant> Credentials::Tenants() const {
  const std::scoped_lock lock(mutex_);
  return tokens_.Tenants();
}

}  // namespace quantd::access
