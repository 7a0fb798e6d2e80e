#pragma once

#include <openssl/ssl.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::access {

// The daemon's certificates and key, and the authorities of its clients, parsed and checked.
class TlsIdentity {
 public:
  // From the PEM texts of the three flags. `authorities` is null if clients need no certificate.
  static absl::StatusOr<TlsIdentity> Parse(const std::string& chain, const std::string& key,
                                           const std::string* authorities);

  // Of the daemon's own certificate, in seconds since 1970.
  int64_t expiry() const;
  // For the handshake of one connection. Thread-safe.
  bool ApplyTo(SSL& connection) const;

 private:
  std::vector<std::shared_ptr<X509>> chain_;
  std::shared_ptr<EVP_PKEY> key_;
  std::shared_ptr<X509_STORE> authorities_;
};

}  // namespace quantd::access
