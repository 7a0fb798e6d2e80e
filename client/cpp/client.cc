#include "client/cpp/client.h"

#include <algorithm>
#include <utility>

#include "client/cpp/operation.h"
#include "client/cpp/replies.h"
#include "formats/status.h"

namespace quantd::client {
namespace {

constexpr std::chrono::seconds kConnectTimeout(10);
// A private daemon that has gone does not come back.
constexpr int kMaxPrivateRetries = 2;

// The first call, which waits for no daemon to appear.
absl::StatusOr<ServerInfo> Greet(const Connection& connection) {
  absl::StatusOr<ServerInfo> info;
  Retry(connection, RandomToken(), Clock::now() + kConnectTimeout, [&](Operation& operation) {
    const auto reply = operation.Call(&Stub::GetServerInfo, v1::GetServerInfoRequest());
    reply.ok() ? info = FromProto(**reply) : info = reply.status();
    return connection.CannotConnect() ? absl::OkStatus() : info.status();
  }).IgnoreError();
  if (!absl::IsDeadlineExceeded(info.status()) && !absl::IsUnimplemented(info.status()))
    return info;
  return absl::UnavailableError(absl::StrCat("what is at ", Quoted(connection.address()),
                                             " does not answer like quantd; correct the address (",
                                             info.status().ToString(), ")"));
}

}  // namespace

Client::Client(std::shared_ptr<const Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  ABSL_ASSIGN_OR_RETURN(auto connection, Connection::Open(address, options, nullptr));
  ABSL_ASSIGN_OR_RETURN(const ServerInfo info, Greet(*connection));
  if (info.has_store) connection->streams().KeepRoutesApart();
  connection->SetInstanceId(info.instance_id);
  connection->segments().SetLease(std::chrono::duration<double>(info.buffer_lease_seconds));
  if (!options.local_socket.empty()) {
    ABSL_RETURN_IF_ERROR(connection->streams().OpenOne(Clock::now() + kConnectTimeout));
  }
  return Client(std::move(connection));
}

absl::StatusOr<Client> Client::StartLocal(const LocalOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<PrivateDaemon> daemon,
                        PrivateDaemon::Start(options.program, options.flags));
  const std::string address = daemon->address();
  ClientOptions client{.timeout = options.client.timeout,
                       .retries = std::min(options.client.retries, kMaxPrivateRetries),
                       .connections = options.client.connections,
                       .stream = options.client.stream,
                       .local_socket = options.client.stream ? daemon->local_socket() : "",
                       .busy_poll = options.client.busy_poll};
  ABSL_ASSIGN_OR_RETURN(auto connection,
                        Connection::Open(address, std::move(client), std::move(daemon)));
  return Client(std::move(connection));
}

const std::string& Client::address() const { return connection_->address(); }

const std::string& Client::local_socket() const { return connection_->options().local_socket; }

Placement& Client::placement() const { return connection_->segments(); }

absl::StatusOr<Tensor> Client::Allocate(DType dtype, Shape shape) const {
  const PlacementScope scope(&placement());
  return PlacedTensor(dtype, std::move(shape));
}

absl::StatusOr<ServerInfo> Client::GetServerInfo() const {
  return Run(*connection_, RandomToken(), [](Operation& op) -> absl::StatusOr<ServerInfo> {
    ABSL_ASSIGN_OR_RETURN(const auto* reply,
                          op.Call(&Stub::GetServerInfo, v1::GetServerInfoRequest()));
    return FromProto(*reply);
  });
}

}  // namespace quantd::client
