#include <httplib.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "formats/status.h"
#include "server/tracing/sender.h"

namespace quantd::tracing {
namespace {

constexpr size_t kMaxAnswerBytes = 1 << 20;

// Our OpenSSL would look for them in the folder in which it was built.
std::string SystemAuthorities() {
  if (const char* path = std::getenv("SSL_CERT_FILE")) return path;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (::access(path, R_OK) == 0) return path;
  }
  return "";
}

}  // namespace

absl::StatusOr<Sender> MakeHttpSender(const Collector& collector) {
  const auto client = std::make_shared<httplib::Client>(
      collector.Origin(), collector.client_certificate, collector.client_key);
  if (!client->is_valid()) {
    return InvalidArgument("cannot use the collector at ", Quoted(collector.Origin()),
                           "; check its port, and that the client's key fits its certificate");
  }
  if (collector.uses_tls) {
    client->set_ca_cert_path(collector.certificate.empty() ? SystemAuthorities()
                                                           : collector.certificate);
  }
  client->set_default_headers({collector.headers.begin(), collector.headers.end()});
  client->set_keep_alive(true);
  client->set_connection_timeout(collector.timeout);
  client->set_read_timeout(collector.timeout);
  client->set_write_timeout(collector.timeout);
  client->set_max_timeout(collector.timeout);
  client->set_payload_max_length(kMaxAnswerBytes);
  return [client, path = collector.path](const std::string& body) -> absl::StatusOr<std::string> {
    const httplib::Result answer = client->Post(path, body, "application/x-protobuf");
    if (!answer) return absl::UnavailableError(httplib::to_string(answer.error()));
    if (answer->status / 100 == 2) return answer->body;
    const bool may_pass = answer->status == 429 || (answer->status >= 502 && answer->status <= 504);
    return absl::Status(may_pass ? absl::StatusCode::kUnavailable : absl::StatusCode::kUnknown,
                        absl::StrCat("it answered with the HTTP status ", answer->status));
  };
}

}  // namespace quantd::tracing
