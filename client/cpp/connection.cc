#include "client/cpp/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>
#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "formats/status.h"
#include "wire/latency.h"
#include "wire/metadata.h"
#include "wire/secret_file.h"

namespace quantd::client {
namespace {

constexpr int kMaxConnections = 64;
constexpr std::chrono::seconds kTokenFileLife(1);

// Rises in the child of each fork. Asking for the process id would cost every call a system call.
int Generation() {
  static int generation = 0;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation;
}

absl::Status CheckOptions(const ClientOptions& options) {
  if (options.connections < 1 || options.connections > kMaxConnections) {
    return InvalidArgument("connections is ", options.connections, "; use 1 to ", kMaxConnections);
  }
  if (options.retries < 0)
    return InvalidArgument("retries is ", options.retries, "; use 0 or more");
  if (!options.token.empty() && !options.token_file.empty()) {
    return InvalidArgument("token and token_file are both set; use one");
  }
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return InvalidArgument("tls_cert and tls_key go together; give both");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadPem(std::string_view option, const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadSecretFile(option, path));
  if (path.empty() || text.find("-----BEGIN ") != std::string::npos) return text;
  return InvalidArgument(option, ": ", Quoted(path), " is no PEM file");
}

bool UsesTls(const ClientOptions& options) {
  return options.tls || !options.tls_ca.empty() || !options.tls_cert.empty() ||
         !options.tls_server_name.empty();
}

// The cause of a failure to reach `address`, and its remedy. gRPC tells them apart only in `words`.
std::string Diagnosis(const std::string& address, const ClientOptions& options,
                      std::string_view words) {
  const auto says = [&](std::initializer_list<std::string_view> phrases) {
    return std::ranges::any_of(phrases, [&](std::string_view phrase) {
      return absl::StrContainsIgnoreCase(words, phrase);
    });
  };
  const std::string server = absl::StrCat("the server at ", Quoted(address));
  const bool hung_up =
      says({"failed to connect"}) && says({"socket closed", "connection reset", "broken pipe",
                                           "end of tcp", "http1.x", "settings frame"});
  if (says({"hostname verification", "peer name"})) {
    return absl::StrCat("the certificate of ", server,
                        " is for another name; give that as tls_server_name (--tls-server-name)");
  }
  if (says({"certificate has expired"})) {
    return absl::StrCat("the certificate of ", server, " has expired; renew it");
  }
  if (says({"certificate_verify_failed", "certificate verify failed"})) {
    return absl::StrCat("the certificate of ", server,
                        " is from no trusted authority; give that authority as tls_ca (--tls-ca)");
  }
  if (says({"wrong_version_number", "wrong version number"})) {
    return absl::StrCat(server, " does not speak TLS; leave out tls (--tls) and its other options");
  }
  if (hung_up && !UsesTls(options)) {
    return absl::StrCat(
        server, " hung up, as one that wants TLS does; set tls (--tls) or tls_ca (--tls-ca)");
  }
  if (UsesTls(options) && (hung_up || says({"alert", "status: 400"}))) {
    return absl::StrCat(server,
                        " refused this client, as one that wants a client's certificate does; give "
                        "one that it trusts as tls_cert and tls_key (--tls-cert, --tls-key)");
  }
  return absl::StrCat("no quantd serves at ", Quoted(address),
                      "; start one there, or correct the address");
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(
    const ClientOptions& options) {
  if (!UsesTls(options)) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions files;
  ABSL_ASSIGN_OR_RETURN(files.pem_root_certs, ReadPem("tls_ca", options.tls_ca));
  ABSL_ASSIGN_OR_RETURN(files.pem_cert_chain, ReadPem("tls_cert", options.tls_cert));
  ABSL_ASSIGN_OR_RETURN(files.pem_private_key, ReadPem("tls_key", options.tls_key));
  return grpc::SslCredentials(files);
}

grpc::ChannelArguments Arguments(const std::string& address, const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  // gRPC would send even these through the proxy that http_proxy names.
  for (const std::string_view loopback : {"127.", "localhost:", "[::1]:"}) {
    if (address.starts_with(loopback)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  // Otherwise channels to one address share a connection.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Notice a daemon that vanished in the middle of a call, and one that has come back.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // We retry whole operations, so gRPC need keep no copy of a message.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // The filter that limits the size of replies takes a seventh of a small call's instructions.
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
  if (!options.tls_server_name.empty()) arguments.SetSslTargetNameOverride(options.tls_server_name);
  return arguments;
}

gpr_timespec ToGrpc(Clock::time_point deadline) {
  if (deadline == Clock::time_point::max()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  const std::chrono::nanoseconds left = deadline - Clock::now();
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(left.count(), GPR_TIMESPAN));
}

}  // namespace

void PreferLatency() { wire::KeepGrpcOnOurThreads(); }

Connection::Connection(std::string address, ClientOptions options,
                       std::unique_ptr<PrivateDaemon> daemon)
    : address_(std::move(address)),
      options_(std::move(options)),
      generation_(Generation()),
      daemon_(std::move(daemon)),
      streams_(*this) {}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(
    std::string address, ClientOptions options, std::unique_ptr<PrivateDaemon> daemon) {
  ABSL_RETURN_IF_ERROR(CheckOptions(options));
  ABSL_ASSIGN_OR_RETURN(const auto credentials, Credentials(options));
  const grpc::ChannelArguments arguments = Arguments(address, options);
  std::shared_ptr<Connection> self(
      new Connection(std::move(address), std::move(options), std::move(daemon)));
  ABSL_RETURN_IF_ERROR(self->ReadToken());
  for (int i = 0; i < self->options_.connections; ++i) {
    const auto channel = grpc::CreateCustomChannel(self->address_, credentials, arguments);
    self->channels_.push_back(channel);
    self->stubs_.push_back(v1::QuantService::NewStub(channel));
  }
  return self;
}

bool Connection::CannotConnect() const {
  const grpc_connectivity_state state = channel(0)->GetState(/*try_to_connect=*/false);
  return state == GRPC_CHANNEL_TRANSIENT_FAILURE || state == GRPC_CHANNEL_SHUTDOWN;
}

bool Connection::IsInherited() const { return Generation() != generation_; }

void Connection::SetInstanceId(std::string id) const {
  const std::scoped_lock lock(mutex_);
  instance_id_ = std::move(id);
}

absl::Status Connection::CheckSameDaemon(const std::string& instance_id,
                                         Clock::time_point deadline) const {
  if (const std::scoped_lock lock(mutex_); daemon_ != nullptr || instance_id_ == instance_id) {
    return absl::OkStatus();
  }
  // The daemon may have started again.
  v1::GetServerInfoResponse info;
  const std::unique_ptr<grpc::ClientContext> context = NewContext(instance_id, deadline);
  ABSL_RETURN_IF_ERROR(ToStatus(stub().GetServerInfo(context.get(), {}, &info), *context));
  SetInstanceId(info.instance_id());
  if (info.instance_id() == instance_id) return absl::OkStatus();
  return InvalidArgument("local_socket is ", Quoted(options_.local_socket),
                         ", which belongs to another daemon than the one at ", Quoted(address_),
                         "; give the --local-socket of that one, or none");
}

absl::Status Connection::CheckKnows(std::string_view field) const {
  if (const std::scoped_lock lock(mutex_); instance_id_ != "") return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(field, " is set, but the daemon at ",
                                               Quoted(address_), " would ignore it; upgrade that"));
}

Clock::time_point Connection::NewDeadline() const {
  const bool limited = options_.timeout && *options_.timeout < std::chrono::years(1);
  return limited ? Clock::now() + *options_.timeout : Clock::time_point::max();
}

absl::Status Connection::ReadToken() const {
  const bool from_file = !options_.token_file.empty();
  token_expiry_ = from_file ? Clock::now() + kTokenFileLife : Clock::time_point::max();
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadSecretFile("token_file", options_.token_file));
  const std::string_view token = absl::StripAsciiWhitespace(from_file ? text : options_.token);
  if (!std::ranges::all_of(token, absl::ascii_isgraph) || (from_file && token.empty())) {
    return InvalidArgument(from_file ? "token_file" : "token",
                           " is not one word of ASCII; give the token alone");
  }
  token_ = token;
  return absl::OkStatus();
}

std::string Connection::Token() const {
  const std::scoped_lock lock(mutex_);
  // A file that is being rewritten leaves the token as it was.
  if (Clock::now() >= token_expiry_) ReadToken().IgnoreError();
  return token_;
}

std::unique_ptr<grpc::ClientContext> Connection::NewContext(const std::string& route,
                                                            Clock::time_point deadline) const {
  auto context = std::make_unique<grpc::ClientContext>();
  context->AddMetadata(wire::kRouteKey, route);
  if (const std::string token = Token(); !token.empty()) {
    context->AddMetadata(wire::kAuthorizationKey, absl::StrCat(wire::kBearer, token));
  }
  context->set_deadline(ToGrpc(deadline));
  return context;
}

absl::Status Connection::ToStatus(const grpc::Status& status,
                                  const grpc::ClientContext& context) const {
  const grpc::StatusCode code = status.error_code();
  if (code == grpc::UNAUTHENTICATED && absl::StrContains(status.error_message(), wire::kBearer)) {
    return absl::UnauthenticatedError(
        "the daemon wants a token; give token or token_file (--token-file, or the variable "
        "QUANTD_CLIENT_TOKEN)");
  }
  const bool may_be_transport = code == grpc::UNAVAILABLE || code == grpc::INTERNAL ||
                                code == grpc::UNKNOWN || code == grpc::CANCELLED;
  if (!may_be_transport || context.GetServerTrailingMetadata().contains(wire::kRequestIdKey)) {
    return {static_cast<absl::StatusCode>(code), status.error_message()};
  }
  if (daemon_ != nullptr) return absl::UnavailableError(daemon_->DescribeLoss());
  return absl::UnavailableError(absl::StrCat(Diagnosis(address_, options_, status.error_message()),
                                             " (", status.error_message(), ")"));
}

std::optional<bool> Connection::Await(grpc::CompletionQueue& queue,
                                      Clock::time_point deadline) const {
  void* tag = nullptr;
  bool ok = false;
  const auto ends_by = [&](gpr_timespec time) {
    return queue.AsyncNext(&tag, &ok, time) == grpc::CompletionQueue::GOT_EVENT;
  };
  const auto has_ended = [&] { return ends_by(gpr_inf_past(GPR_CLOCK_MONOTONIC)); };
  // Among many callers, spinning takes more from the others than it saves.
  const bool is_alone = ++waiting_ == 1;
  const bool ended =
      (is_alone && wire::SpinUntil(options_.busy_poll, has_ended)) || ends_by(ToGrpc(deadline));
  --waiting_;
  return ended ? std::optional(ok) : std::nullopt;
}

}  // namespace quantd::client
