// The unary methods of QuantService as POST /quantd.v1.QuantService/METHOD, with JSON.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/address.h"
#include "server/rpc/request.h"

namespace quantd::rpc {

// Gives each connection a thread. It speaks TLS if the gRPC port does.
class HttpServer {
 public:
  // `hosts` are further names that a request may have as its Host. `backend` must outlive the
  // server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address,
                                                           const std::vector<std::string>& hosts,
                                                           const Backend& backend);
  // Waits for every connection to end.
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
  // Closes the port. False if a caller who has stalled keeps a connection open.
  virtual bool Stop() = 0;
};

}  // namespace quantd::rpc
