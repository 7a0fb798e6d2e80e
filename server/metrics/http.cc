#include "server/metrics/http.h"

#include <httplib.h>

#include <chrono>
#include <utility>

#include "absl/strings/ascii.h"
#include "formats/status.h"
#include "server/http_listener.h"

namespace quantd::metrics {
namespace {

constexpr char kReadyPath[] = "/readyz";
// A client that is slow holds a thread for this long at a time.
constexpr std::chrono::seconds kTimeout(2);
constexpr size_t kThreads = 2;
constexpr size_t kMaxThreads = 32;
constexpr size_t kMaxWaitingConnections = 256;

class Endpoint final : public HttpServer {
 public:
  Endpoint(absl::AnyInvocable<std::string() const> scrape, const Health& health)
      : scrape_(std::move(scrape)) {
    server_.Get("/metrics", [this](const httplib::Request&, httplib::Response& reply) {
      reply.set_content(scrape_(), "text/plain; version=0.0.4; charset=utf-8");
    });
    const auto answer = [&health](bool good, httplib::Response& reply) {
      reply.status = good ? httplib::OK_200 : httplib::ServiceUnavailable_503;
      reply.set_content(absl::StrCat(health.text(), "\n"), "text/plain");
    };
    server_.Get("/healthz", [&health, answer](const httplib::Request&, httplib::Response& reply) {
      answer(health.state() != Health::State::kFaulted, reply);
    });
    server_.Get(kReadyPath, [&health, answer](const httplib::Request&, httplib::Response& reply) {
      answer(health.serving(), reply);
    });
    server_.new_task_queue = [] {
      return new httplib::ThreadPool(kThreads, kMaxThreads, kMaxWaitingConnections);
    };
    server_.set_keep_alive_max_count(1).set_keep_alive_timeout(kTimeout.count());
    server_.set_read_timeout(kTimeout).set_write_timeout(kTimeout).set_payload_max_length(0);
  }

  bool Listen(const std::string& host, int port) { return listener_.Start(host, port); }
  int port() const override { return listener_.port(); }

 private:
  const absl::AnyInvocable<std::string() const> scrape_;
  httplib::Server server_;
  HttpListener listener_{server_};
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(
    const std::string& host, int port, absl::AnyInvocable<std::string() const> scrape,
    const Health& health) {
  auto endpoint = std::make_unique<Endpoint>(std::move(scrape), health);
  if (endpoint->Listen(host, port)) return endpoint;
  return absl::UnavailableError(
      absl::StrCat("cannot serve metrics on port ", port, " of ", Quoted(host)));
}

absl::Status ProbeReady(const std::string& host, int port) {
  httplib::ClientImpl client(host, port);
  client.set_connection_timeout(kTimeout);
  client.set_read_timeout(kTimeout);
  const httplib::Result reply = client.Get(kReadyPath);
  if (reply && reply->status == httplib::OK_200) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "the daemon with metrics on port ", port, " of ", Quoted(host), " is not ready: ",
      reply ? Quoted(absl::StripAsciiWhitespace(reply->body)) : httplib::to_string(reply.error())));
}

}  // namespace quantd::metrics
