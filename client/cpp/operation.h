// The calls that make up one operation of Client: uploads, the call itself, downloads, clean-up.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "client/cpp/loan.h"
#include "client/cpp/types.h"
#include "formats/quantized.h"
#include "formats/status.h"

namespace quantd::client {

// 128 random bits in hexadecimal.
std::string RandomToken();

// One attempt. All its calls carry one `quantd-route`, so that a proxy sends them to the daemon
// that has its buffers. Those are deleted when it is destroyed, whether or not it succeeded.
class Operation {
 public:
  // A repeat keeps to unary calls on one connection, in case others lead to another daemon.
  Operation(const Connection& connection, std::string route, Clock::time_point deadline,
            bool is_repeat);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  const Connection& connection() const { return connection_; }
  // Makes it use that connection alone, and hold `uploading` for each upload: two that share a
  // connection would both end late. Call it before anything else.
  void KeepTo(int index, std::mutex& uploading) {
    connection_index_ = index;
    uploading_ = &uploading;
  }

  // Makes `out`, if there is one, take what ReceiveResult gives. Call it before Send.
  void DeliverTo(const std::optional<Tensor>& out) { out_ = out; }

  // Puts a tensor in a request, or in a segment, or in a buffer if the request is full.
  absl::Status Send(const Tensor& tensor, v1::Tensor& message);
  absl::Status Send(const Quantized& matrix, v1::Quantized& message);

  // The reply lives until the next call, or as long as a tensor that was received from it.
  template <typename Request, typename Reply>
  absl::StatusOr<const Reply*> Call(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                 const Request&, Reply*),
                                    const Request& request) {
    const Timer timer(*this);
    const auto reply = std::make_shared<Reply>();
    const std::unique_ptr<grpc::ClientContext> context = NewContext();
    if (WantsTensors(request)) AddOffer(*context, Offer());
    const grpc::Status status = (stub().*method)(context.get(), request, reply.get());
    ABSL_RETURN_IF_ERROR(Settle(connection_.ToStatus(status, *context)));
    AdoptBuffers(*reply);
    reply_ = reply;
    return reply.get();
  }
  // The same for request.gemm() or request.moe(), by the quickest way that is open.
  absl::StatusOr<const v1::GemmResponse*> CallGemm(v1::StreamGemmRequest& request);

  // `message` is a part of the latest reply.
  absl::StatusOr<Tensor> Receive(const v1::Tensor& message);
  absl::StatusOr<Quantized> Receive(const v1::Quantized& message);
  // The same for the only tensor of a reply, with its `run`. Call it last.
  absl::StatusOr<TensorReply> ReceiveResult(const v1::Tensor& message, const v1::RunInfo& run);

  // Deletes the buffers that Send has made, and makes room in the next request.
  void DropInputs();
  // Deletes the buffers of its replies, and lets Send overwrite those that it has made: the daemon
  // takes longer to touch fresh memory than to fill it.
  void Recycle();
  // Keeps the buffers of its replies from expiring.
  absl::Status RenewResults();

  // For a refusal: whether the client's own segments may have been in the way, and are no longer.
  bool MadeRoomAfter(const absl::Status& status);

  // Adds this side's times, so call it last.
  RunInfo Describe(const v1::RunInfo& run) const;

 private:
  // Counts its life as time spent in calls.
  struct Timer {
    explicit Timer(Operation& operation) : operation(operation) {}
    ~Timer() { operation.call_time_ += Clock::now() - start; }
    Operation& operation;
    const Clock::time_point start = Clock::now();
  };
  // Moves bytes `begin` to `end` on the connection `index`.
  using Mover = absl::FunctionRef<absl::Status(int index, size_t begin, size_t end)>;

  Stub& stub() const { return connection_.stub(connection_index_.value_or(0)); }
  std::unique_ptr<grpc::ClientContext> NewContext() const {
    return connection_.NewContext(route_, deadline_);
  }
  template <typename Request>
  static bool WantsTensors(const Request& request) {
    if constexpr (requires { request.include_tensors(); }) {
      return request.include_tensors();
    } else {
      return requires { request.delivery(); };
    }
  }
  // Null if there are no segments.
  Loan* loan();
  // Where the result may be written as it comes, or null.
  const Tensor* direct_out() const { return out_ && !out_is_input_ ? &*out_ : nullptr; }
  // Empty if there are none.
  std::string Offer();
  static void AddOffer(grpc::ClientContext& context, const std::string& offer);
  absl::Status Settle(absl::Status status);
  void Adopt(const v1::BufferSlice& slice);
  void AdoptBuffers(const google::protobuf::Message& message);
  void Delete(std::set<std::string>& buffer_ids);
  absl::Status CallUnaryGemm(const v1::StreamGemmRequest& request, v1::GemmResponse& reply) const;
  absl::Status MoveInParallel(size_t size, Mover move);
  absl::StatusOr<std::string> TakeBuffer(size_t size);
  absl::StatusOr<std::string> Upload(std::string_view bytes);
  absl::StatusOr<Tensor> Download(const v1::BufferSlice& slice, DType dtype, const Shape& shape);

  const Connection& connection_;
  const std::string route_;
  const Clock::time_point deadline_;
  const bool is_repeat_;
  std::optional<int> connection_index_;
  std::mutex* uploading_ = nullptr;
  const Clock::time_point start_ = Clock::now();
  Clock::duration call_time_{};
  int64_t request_bytes_ = 0;
  std::set<std::string> input_ids_;
  std::multimap<size_t, std::string> filled_;  // Of those, by size: the ones that a request names,
  std::multimap<size_t, std::string> spare_;   // and the others.
  std::set<std::string> result_ids_;
  std::optional<Tensor> out_;
  bool out_is_input_ = false;  // Then only a whole result may overwrite it.
  std::optional<Loan> loan_;
  std::shared_ptr<const void> reply_;
};

// Runs `body` as an operation, and again, as the connection's options allow, while it is
// Unavailable or Aborted. `body` must be safe to repeat.
absl::Status Retry(const Connection& connection, const std::string& route,
                   Clock::time_point deadline, absl::FunctionRef<absl::Status(Operation&)> body);

// The same for a `body` that returns a StatusOr.
template <typename Body>
std::invoke_result_t<Body, Operation&> RunBy(const Connection& connection, const std::string& route,
                                             Clock::time_point deadline, const Body& body) {
  std::invoke_result_t<Body, Operation&> result;
  ABSL_RETURN_IF_ERROR(Retry(connection, route, deadline, [&](Operation& operation) {
    result = body(operation);
    return result.status();
  }));
  return result;
}

// The same within the connection's timeout.
template <typename Body>
auto Run(const Connection& connection, const std::string& route, const Body& body) {
  return RunBy(connection, route, connection.NewDeadline(), body);
}

}  // namespace quantd::client
