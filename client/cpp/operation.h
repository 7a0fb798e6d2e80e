// The calls that make up one operation of Client: uploads, the call itself, downloads, clean-up.

#pragma once

#include <grpcpp/client_context.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cpp/private_daemon.h"
#include "formats/quantized.h"
#include "formats/status.h"
#include "quantd/v1/service.grpc.pb.h"

namespace quantd::client {

using Stub = v1::QuantService::Stub;
using Timeout = std::optional<std::chrono::milliseconds>;

class Connection {
 public:
  // Does not wait for the daemon. `daemon` may be null.
  Connection(std::string address, Timeout timeout, std::unique_ptr<PrivateDaemon> daemon);

  const std::string& address() const { return address_; }
  Timeout timeout() const { return timeout_; }
  Stub& stub() const { return *stub_; }

 private:
  const std::string address_;
  const Timeout timeout_;
  const std::unique_ptr<PrivateDaemon> daemon_;  // Before the stub, so that it stops after it.
  const std::unique_ptr<Stub> stub_;
};

// 128 random bits in hexadecimal.
std::string RandomToken();

// All its calls carry one `quantd-route`, so that a proxy sends them to the daemon that has its
// buffers. Those are deleted when it is destroyed, whether or not it succeeded.
class Operation {
 public:
  Operation(const Connection& connection, std::string route, Timeout timeout);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  // Puts a tensor in a request, or in a buffer if the request is full.
  absl::Status Send(const Tensor& tensor, v1::Tensor& message);
  absl::Status Send(const Quantized& matrix, v1::Quantized& message);

  // The reply lives as long as this or a tensor that was received from it.
  template <typename Request, typename Reply>
  absl::StatusOr<const Reply*> Call(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                 const Request&, Reply*),
                                    const Request& request) {
    const auto reply = std::make_shared<Reply>();
    ABSL_RETURN_IF_ERROR(
        ToStatus((connection_.stub().*method)(NewContext().get(), request, reply.get())));
    AdoptBuffers(*reply);
    reply_ = reply;
    return reply.get();
  }

  // `message` is a part of the latest reply.
  absl::StatusOr<Tensor> Receive(const v1::Tensor& message);
  absl::StatusOr<Quantized> Receive(const v1::Quantized& message);

 private:
  std::unique_ptr<grpc::ClientContext> NewContext() const;
  absl::Status ToStatus(const grpc::Status& status) const;
  void AdoptBuffers(const google::protobuf::Message& message);
  absl::StatusOr<std::string> Upload(std::string_view bytes);
  absl::StatusOr<Tensor> Download(const v1::BufferSlice& slice, DType dtype, const Shape& shape);

  const Connection& connection_;
  const std::string route_;
  std::optional<std::chrono::system_clock::time_point> deadline_;
  int64_t request_bytes_ = 0;
  std::set<std::string> buffer_ids_;
  std::shared_ptr<const void> reply_;
};

}  // namespace quantd::client
