#include "server/access/tls_identity.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <algorithm>
#include <ctime>
#include <ranges>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "formats/status.h"

namespace quantd::access {
namespace {

auto OpenText(const std::string& text) {
  return std::unique_ptr<BIO, decltype(&BIO_free)>(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
}

absl::StatusOr<std::vector<std::shared_ptr<X509>>> ParseCertificates(std::string_view flag,
                                                                     const std::string& pem) {
  const auto text = OpenText(pem);
  std::vector<std::shared_ptr<X509>> certificates;
  while (X509* next = PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  if (certificates.empty() || ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return InvalidArgument(flag, " holds no whole certificates; use a PEM file");
  }
  return certificates;
}

}  // namespace

absl::StatusOr<TlsIdentity> TlsIdentity::Parse(const std::string& chain, const std::string& key,
                                               const std::string* authorities) {
  const absl::Cleanup clear = ERR_clear_error;
  TlsIdentity identity;
  ABSL_ASSIGN_OR_RETURN(identity.chain_, ParseCertificates("--tls-cert", chain));
  pem_password_cb* no_password = [](char*, int, int, void*) { return -1; };
  identity.key_.reset(PEM_read_bio_PrivateKey(OpenText(key).get(), nullptr, no_password, nullptr),
                      EVP_PKEY_free);
  if (!identity.key_) {
    return InvalidArgument("--tls-key holds no key; use a PEM file without a password");
  }
  if (X509_check_private_key(identity.chain_.front().get(), identity.key_.get()) != 1) {
    return InvalidArgument("--tls-key is not the key of the first certificate in --tls-cert");
  }
  if (authorities == nullptr) return identity;
  ABSL_ASSIGN_OR_RETURN(const auto roots, ParseCertificates("--tls-client-ca", *authorities));
  identity.authorities_.reset(X509_STORE_new(), X509_STORE_free);
  for (const auto& root : roots) X509_STORE_add_cert(identity.authorities_.get(), root.get());
  return identity;
}

int64_t TlsIdentity::expiry() const {
  std::tm time{};
  return ASN1_TIME_to_tm(X509_get0_notAfter(chain_.front().get()), &time) == 1 ? timegm(&time) : 0;
}

bool TlsIdentity::ApplyTo(SSL& connection) const {
  const auto add = [&](const auto& issuer) {
    return SSL_add1_chain_cert(&connection, issuer.get()) == 1;
  };
  // A second handshake message, or a renegotiation, may bring us here again.
  SSL_certs_clear(&connection);
  return SSL_use_certificate(&connection, chain_.front().get()) == 1 &&
         SSL_use_PrivateKey(&connection, key_.get()) == 1 &&
         std::ranges::all_of(chain_ | std::views::drop(1), add) &&
         (!authorities_ || SSL_set1_verify_cert_store(&connection, authorities_.get()) == 1);
}

}  // namespace quantd::access
