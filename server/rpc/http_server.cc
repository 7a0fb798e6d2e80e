#include "server/rpc/http_server.h"

#include <arpa/inet.h>
#include <httplib.h>

#include <algorithm>
#include <array>
#include <climits>
#include <condition_variable>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "formats/byte_text.h"
#include "formats/status.h"
#include "server/http_listener.h"
#include "server/log.h"
#include "server/rpc/json.h"
#include "server/rpc/methods.h"
#include "wire/metadata.h"

namespace quantd::rpc {
namespace {

using engine::Clock;

constexpr char kJsonType[] = "application/json";
constexpr std::chrono::seconds kIdleTimeout(5);
constexpr std::chrono::seconds kStopPatience(1);

// Whether this thread's connection has had a failure, after which the caller is told to close it.
// httplib reads on all the same, also from the middle of a request that it could not parse. The
// body of that request, which a web page may choose freely, would then pass for a request.
thread_local bool connection_has_failed = false;
// A tenant's connection keeps its last call's places among the streams while it idles. Otherwise
// one tenant could fill all connections without ever passing its share.
thread_local std::array<metrics::Share, 2> idle_slots;

// httplib's own pool may leave a new connection waiting behind one that is kept alive.
class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  explicit ThreadPerConnection(int64_t most) : most_(most) {}

  bool enqueue(std::function<void()> serve) override {
    const std::scoped_lock lock(mutex_);
    if (open_ >= most_) return Refuse("as many connections are open as --max-streams allows");
    try {
      std::thread([this, serve = std::move(serve)] {
        serve();
        idle_slots = {};
        OPENSSL_thread_stop();  // Now, since the process may end as soon as the count is 0.
        const std::scoped_lock lock(mutex_);
        if (--open_ == 0) emptied_.notify_all();
      }).detach();
    } catch (const std::system_error& error) {
      return Refuse(error.what());
    }
    ++open_;
    return true;
  }

  void shutdown() override {
    std::unique_lock lock(mutex_);
    emptied_.wait(lock, [&] { return open_ == 0; });
  }

 private:
  static bool Refuse(std::string_view reason) {
    LogThrottled(LogLevel::kWarning, "http_refused", {{"message", reason}});
    return false;
  }

  const int64_t most_;
  std::mutex mutex_;
  std::condition_variable emptied_;
  int64_t open_ = 0;  // Guarded by mutex_.
};

std::string_view Header(const httplib::Request& http, std::string_view key) {
  const auto found = http.headers.find(std::string(key));
  return found == http.headers.end() ? std::string_view() : found->second;
}

class HttpCaller final : public Caller {
 public:
  HttpCaller(const Backend& backend, const httplib::Request& http) : http_(http) {
    takes_json = true;
    ReadMetadata(backend, [&](std::string_view key) { return Header(http, key); });
  }

  bool HasGone() const override { return http_.is_connection_closed(); }
  std::string Address() const override {
    const bool is_ipv6 = absl::StrContains(http_.remote_addr, ':');
    return absl::StrCat(is_ipv6 ? "http:[" : "http:", http_.remote_addr, is_ipv6 ? "]:" : ":",
                        http_.remote_port);
  }

 private:
  const httplib::Request& http_;
};

// It lasts until its reply has been sent, and so holds the memory of that too.
struct HttpCall {
  HttpCall(const Backend& backend, std::string_view rpc, const httplib::Request& http)
      : caller(backend, http),
        slot(backend.traffic.open_streams, 1),
        request(backend, rpc, caller) {}
  HttpCall(const HttpCall&) = delete;
  HttpCall& operator=(const HttpCall&) = delete;
  ~HttpCall() {
    if (caller.tenants_slot.amount() > 0)
      idle_slots = {std::move(slot), std::move(caller.tenants_slot)};
  }

  HttpCaller caller;
  metrics::Share slot;
  Request request;
  std::string reply;
};

void Fail(const absl::Status& status, int http_status, httplib::Response& response) {
  response.status = http_status;
  if (absl::IsUnauthenticated(status)) response.set_header("WWW-Authenticate", "Bearer");
  response.set_content(FailureToJson(status), kJsonType);
}

// A web page can send other types to any address, but JSON only where a server has agreed to it.
bool HasJsonType(const httplib::Request& http) {
  const std::string_view type = Header(http, "Content-Type");
  return absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(type.substr(0, type.find(';'))),
                                kJsonType);
}

absl::Status ApplyTimeout(std::string_view text, Request& request) {
  if (text.empty()) return absl::OkStatus();
  constexpr std::string_view kUnits = "HMSmun";
  constexpr std::array kSeconds = {3600.0, 60.0, 1.0, 1e-3, 1e-6, 1e-9};
  const size_t unit = kUnits.find(text.back());
  uint32_t count = 0;
  if (unit == std::string_view::npos ||
      !absl::SimpleAtoi(text.substr(0, text.size() - 1), &count)) {
    return InvalidArgument("Grpc-Timeout is ", Quoted(text),
                           "; use a whole number and a unit, such as 5S or 250m");
  }
  request.LimitTo(count * kSeconds[unit]);
  return absl::OkStatus();
}

// Returns the request as gRPC would have brought it.
absl::StatusOr<absl::Cord> ReadBody(const Backend& backend, const httplib::Request& http,
                                    const httplib::ContentReader& reader,
                                    const google::protobuf::Descriptor& type, Request& request) {
  if (const std::string_view coding = Header(http, "Content-Encoding");
      !coding.empty() && coding != "identity") {
    return InvalidArgument("Content-Encoding is ", Quoted(coding), "; send the body uncompressed");
  }
  const size_t most = backend.engine.limits().max_message_bytes;
  // The caller sets the pace of this part, so it gets no more memory than its bytes take.
  const auto make_room = [&](size_t bytes) {
    if (bytes <= most) return request.HoldMemory(static_cast<int64_t>(bytes));
    return absl::ResourceExhaustedError(
        absl::StrCat("the body has more than ", ByteText(most),
                     "; split it, use gRPC's buffers, or raise the daemon's --max-message-bytes"));
  };
  const size_t announced = http.get_header_value_u64("Content-Length");
  ABSL_RETURN_IF_ERROR(make_room(announced));
  std::string json;
  json.reserve(announced);
  const auto deadline = Clock::now() + backend.options.stall_timeout;
  absl::Status status;
  const bool is_whole = reader([&](const char* data, size_t size) {
    if (json.size() + size > announced) status = make_room(json.size() + size);  // It is chunked.
    if (status.ok()) json.append(data, size);
    return status.ok() && Clock::now() < deadline;
  });
  ABSL_RETURN_IF_ERROR(status);
  if (is_whole) {
    ABSL_RETURN_IF_ERROR(request.HoldMemory(kJsonRequestGrowth * std::ssize(json)));
    return JsonToBytes(json, type);
  }
  if (Clock::now() >= deadline) ++backend.traffic.stalled_streams;
  return absl::CancelledError("the body broke off, or took longer than --stall-timeout");
}

class JsonServer final : public HttpServer {
 public:
  JsonServer(const Address& address, const std::vector<std::string>& hosts, const Backend& backend)
      : backend_(backend),
        is_loopback_(!address.IsBeyondLoopback()),
        hosts_(hosts),
        server_(MakeServer(backend.credentials)) {
    hosts_.insert(hosts_.end(), {"localhost", address.host});
    for (const Method& method : Methods()) AddRoute(method);
    server_->set_pre_routing_handler(
        [this](const httplib::Request& http, httplib::Response& response) {
          using enum httplib::Server::HandlerResponse;
          return Screen(http, response) ? Unhandled : Handled;
        });
    server_->set_error_handler([](const httplib::Request&, httplib::Response& response) {
      connection_has_failed = true;
      if (!response.body.empty()) return;
      Fail(InvalidArgument("the request is no valid HTTP, or a line of it is longer than 8 KiB"),
           response.status, response);
    });
    server_->new_task_queue = [most = backend.options.max_streams] {
      return new ThreadPerConnection(most);
    };
    const auto stall = std::chrono::ceil<std::chrono::milliseconds>(backend.options.stall_timeout);
    server_->set_read_timeout(stall).set_write_timeout(stall).set_tcp_nodelay(true);
    server_->set_keep_alive_timeout(kIdleTimeout.count()).set_keep_alive_max_count(INT_MAX);
    // Past the daemon's own limit, so that ReadBody is the one to refuse, and says why. httplib
    // reads and drops so much of a refused body, which lets its sender see the answer.
    server_->set_payload_max_length(2 * backend.engine.limits().max_message_bytes);
  }

  bool Listen(const Address& address) { return listener_.Start(address.HostName(), address.port); }
  int port() const override { return listener_.port(); }
  bool Stop() override { return listener_.Stop(kStopPatience); }

 private:
  static std::unique_ptr<httplib::Server> MakeServer(const access::Credentials& credentials) {
    if (credentials.files().tls_cert.empty()) return std::make_unique<httplib::Server>();
    return std::make_unique<httplib::SSLServer>([&](httplib::tls::ctx_t context) {
      credentials.ConfigureTls(*static_cast<SSL_CTX*>(context));
      return true;
    });
  }

  void AddRoute(const Method& method) {
    const std::string path = absl::StrCat("/", method.service, "/", method.name);
    methods_[path] = &method;
    if (method.answer == nullptr) return;
    const google::protobuf::Descriptor& type = *v1::GemmRequest::descriptor()
                                                    ->file()
                                                    ->service(0)
                                                    ->FindMethodByName(method.name)
                                                    ->input_type();
    server_->Post(path,
                  [this, &method, &type](const httplib::Request& http, httplib::Response& response,
                                         const httplib::ContentReader& reader) {
                    Serve(method, type, http, reader, response);
                  });
  }

  // A web page whose own name has come to point at the daemon counts as its origin, and may send
  // JSON. It gives that name as the Host. It can pass neither TLS nor a check of tokens.
  bool AcceptsHost(std::string_view header) const {
    const access::CredentialFiles& files = backend_.credentials.files();
    if (!files.tls_cert.empty() || (!is_loopback_ && !files.token_file.empty())) return true;
    const size_t colon = header.rfind(':');
    const bool has_port = colon != std::string_view::npos && !header.ends_with(']');
    const Address host{.host = std::string(has_port ? header.substr(0, colon) : header)};
    const auto is_host = [&](const std::string& name) {
      return absl::EqualsIgnoreCase(name, host.host);
    };
    if (std::ranges::any_of(hosts_, is_host)) return true;
    in6_addr number{};
    const int family = host.host.starts_with('[') ? AF_INET6 : AF_INET;
    return inet_pton(family, host.HostName().c_str(), &number) == 1 &&
           (!is_loopback_ || !host.IsBeyondLoopback());
  }

  // False if the request is no call, and has been answered. It reads none of the body.
  bool Screen(const httplib::Request& http, httplib::Response& response) const {
    const auto refuse = [&](int http_status, absl::StatusCode code, const auto&... parts) {
      const absl::Status status(code, absl::StrCat(parts...));
      LogThrottled(LogLevel::kInfo, "http_refused",
                   {{"peer", HttpCaller(backend_, http).Address()}, {"message", status.message()}});
      Fail(status, http_status, response);
      return false;
    };
    using enum absl::StatusCode;
    if (connection_has_failed) {
      return refuse(httplib::BadRequest_400, kInvalidArgument,
                    "an earlier request on this connection has failed; open another");
    }
    if (const std::string_view host = Header(http, "Host"); !AcceptsHost(host)) {
      return refuse(httplib::Forbidden_403, kPermissionDenied, "Host is ", Quoted(host),
                    "; call the daemon by its address, or add that name to its --http-hosts");
    }
    const auto method = methods_.find(http.path);
    if (method == methods_.end()) {
      return refuse(httplib::NotFound_404, kNotFound, "the path is ", Quoted(http.path),
                    "; use /quantd.v1.QuantService/METHOD, with a method such as GetServerInfo");
    }
    if (method->second->answer == nullptr) {
      return refuse(httplib::NotImplemented_501, kUnimplemented, method->second->name,
                    " is no unary method of QuantService; call it over gRPC");
    }
    if (http.method != "POST") {
      response.set_header("Allow", "POST");
      return refuse(httplib::MethodNotAllowed_405, kUnimplemented, "the HTTP method is ",
                    Quoted(http.method), "; use POST");
    }
    if (!http.ranges.empty()) {
      return refuse(httplib::BadRequest_400, kInvalidArgument, "Range is ",
                    Quoted(Header(http, "Range")), "; leave it out, since replies come whole");
    }
    if (HasJsonType(http)) return true;
    return refuse(httplib::UnsupportedMediaType_415, kInvalidArgument, "Content-Type is ",
                  Quoted(Header(http, "Content-Type")), "; send `Content-Type: ", kJsonType, "`");
  }

  void Serve(const Method& method, const google::protobuf::Descriptor& type,
             const httplib::Request& http, const httplib::ContentReader& reader,
             httplib::Response& response) const {
    idle_slots = {};
    const auto call = std::make_shared<HttpCall>(backend_, method.name, http);
    Request& request = call->request;
    response.set_header(wire::kRequestIdKey, request.id());
    absl::Status status = request.Admit(call->slot);
    if (status.ok()) status = ApplyTimeout(Header(http, "Grpc-Timeout"), request);
    absl::StatusOr<absl::Cord> bytes =
        status.ok() ? ReadBody(backend_, http, reader, type, request) : status;
    absl::StatusOr<std::string> reply;
    status = bytes.ok() ? method.answer(request, *std::move(bytes),
                                        [&](const auto& message) { reply = ToJson(message); })
                        : request.Finish(bytes.status());
    if (status.ok()) status = reply.status();
    if (!status.ok()) return Fail(status, HttpStatusOf(status.code()), response);

    call->reply = *std::move(reply);
    request.ReduceMemory(std::ssize(call->reply));
    response.status = httplib::OK_200;
    const auto deadline = Clock::now() + backend_.options.stall_timeout;
    response.set_content_provider(
        call->reply.size(), kJsonType,
        [this, call, deadline](size_t offset, size_t size, httplib::DataSink& sink) {
          constexpr size_t kPieceBytes = 256 << 10;
          const bool sent = sink.write(call->reply.data() + offset, std::min(size, kPieceBytes));
          if (Clock::now() < deadline) return sent;
          ++backend_.traffic.stalled_streams;
          return false;
        });
  }

  const Backend& backend_;
  const bool is_loopback_;
  std::vector<std::string> hosts_;
  std::map<std::string, const Method*> methods_;  // By path.
  const std::unique_ptr<httplib::Server> server_;
  HttpListener listener_{*server_};
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              const std::vector<std::string>& hosts,
                                                              const Backend& backend) {
  auto server = std::make_unique<JsonServer>(address, hosts, backend);
  if (server->Listen(address)) return server;
  return absl::UnavailableError(absl::StrCat("cannot serve HTTP on ", Quoted(address.Text())));
}

}  // namespace quantd::rpc
