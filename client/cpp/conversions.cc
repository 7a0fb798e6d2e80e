// Client's calls that turn a matrix from one form into another.

#include <utility>

#include "client/cpp/bands.h"
#include "client/cpp/client.h"
#include "client/cpp/operation.h"
#include "client/cpp/replies.h"
#include "client/cpp/requests.h"
#include "formats/status.h"
#include "wire/wire.h"

namespace quantd::client {
namespace {

absl::StatusOr<QuantizeReply> QuantizeAtOnce(Operation& operation,
                                             const std::vector<Tensor>& sources,
                                             const QuantizeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const auto request, SendQuantize(operation, sources, options));
  ABSL_ASSIGN_OR_RETURN(const auto* reply, operation.Call(&Stub::Quantize, request));
  if (reply->results_size() != request.sources_size()) return WrongResultCount();
  QuantizeReply result{.losses = LossesOf(*reply), .notes = ToVector(reply->notes())};
  for (const v1::QuantizeResult& part : reply->results()) {
    ABSL_ASSIGN_OR_RETURN(result.matrices.emplace_back(), operation.Receive(part.quantized()));
  }
  result.run = operation.Describe(reply->run());
  return result;
}

absl::StatusOr<QuantizeReply> ReadAndQuantize(const Connection& connection,
                                              Clock::time_point deadline, DType dtype,
                                              const Shape& whole, Client::RowReader read,
                                              const QuantizeOptions& options) {
  const int64_t n = whole.front();
  const auto quantize = [&](Operation& operation, int64_t first,
                            int64_t count) -> absl::StatusOr<QuantizeReply> {
    const PlacementScope scope(&connection.segments());
    ABSL_ASSIGN_OR_RETURN(const Tensor rows, read(first, count));
    Shape shape = whole;
    shape.front() = count;
    if (rows.dtype() != dtype || rows.shape() != shape) {
      return absl::FailedPreconditionError(absl::StrCat(
          "read(", first, ", ", count, ") gave ", Name(rows.dtype()), " ", ShapeText(rows.shape()),
          "; it must give ", Name(dtype), " ", ShapeText(shape)));
    }
    return QuantizeAtOnce(operation, {rows}, options);
  };
  const int64_t bytes = connection.options().connections > 1 ? kOverlappedBandBytes : kBandBytes;
  const int64_t rows = whole.size() == 3 ? ExpertsPerBand(dtype, whole, options, bytes)
                                         : RowsPerBand(dtype, n, whole.back(), options, bytes);
  if (rows < n) {
    auto reply = QuantizeInBands(connection, deadline, n, rows, quantize);
    // Only the whole matrix gets a refusal with the right position.
    if (!absl::IsInvalidArgument(reply.status())) return reply;
  }
  return RunBy(connection, RandomToken(), deadline,
               [&](Operation& op) { return quantize(op, 0, n); });
}

}  // namespace

absl::StatusOr<QuantizeReply> Client::Quantize(const std::vector<Tensor>& sources,
                                               const QuantizeOptions& options) const {
  const Clock::time_point deadline = connection_->NewDeadline();
  // Rows that are at hand gain from bands only if several can be on their way over a network.
  constexpr int64_t kMinBytesForBands = 32 << 20;
  if (connection_->options().connections > 1 && sources.size() == 1 &&
      (sources[0].rank() == 2 || sources[0].rank() == 3) &&
      sources[0].size_bytes() >= kMinBytesForBands && connection_->segments().Pool() == nullptr) {
    const Tensor& source = sources[0];
    auto reply = ReadAndQuantize(
        *connection_, deadline, source.dtype(), source.shape(),
        [&](int64_t first, int64_t count) { return source.Rows(first, count); }, options);
    // One call takes fewer buffers and streams than several bands.
    if (!absl::IsResourceExhausted(reply.status())) return reply;
  }
  return RunBy(*connection_, RandomToken(), deadline,
               [&](Operation& op) { return QuantizeAtOnce(op, sources, options); });
}

absl::StatusOr<QuantizeReply> Client::QuantizeRows(DType dtype, int64_t n, int64_t k,
                                                   RowReader read,
                                                   const QuantizeOptions& options) const {
  return ReadAndQuantize(*connection_, connection_->NewDeadline(), dtype, {n, k}, read, options);
}

absl::StatusOr<TensorReply> Client::Dequantize(const Matrix& matrix, std::optional<DType> dtype,
                                               const std::optional<Tensor>& out) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<TensorReply> {
    op.DeliverTo(out);
    v1::DequantizeRequest request;
    if (dtype) request.set_dtype(wire::ToProto(*dtype));
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, request));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Dequantize, request));
    return op.ReceiveResult(reply->tensor(), reply->run());
  });
}

absl::StatusOr<PackReply> Client::Pack(const Matrix& matrix, std::string_view layout) const {
  return Run(*connection_, RouteOf(matrix), [&](Operation& op) -> absl::StatusOr<PackReply> {
    v1::PackRequest request;
    request.set_layout(layout);
    ABSL_RETURN_IF_ERROR(SendMatrix(op, matrix, request));
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Pack, request));
    PackReply result{.notes = ToVector(reply->notes())};
    for (const auto& [name, tensor] : reply->tensors()) {
      ABSL_ASSIGN_OR_RETURN(result.tensors[name], op.Receive(tensor));
    }
    result.run = op.Describe(reply->run());
    return result;
  });
}

absl::StatusOr<UnpackReply> Client::Unpack(const TensorMap& tensors, std::string_view layout,
                                           const UnpackOptions& options) const {
  return Run(*connection_, RandomToken(), [&](Operation& op) -> absl::StatusOr<UnpackReply> {
    v1::UnpackRequest request;
    request.set_layout(layout);
    request.mutable_shape()->Assign(options.shape.begin(), options.shape.end());
    *request.mutable_scheme() = wire::ToProto(options.scheme);
    for (const auto& [name, tensor] : tensors) {
      ABSL_RETURN_IF_ERROR(op.Send(tensor, (*request.mutable_tensors())[name]));
    }
    ABSL_ASSIGN_OR_RETURN(const auto* reply, op.Call(&Stub::Unpack, request));
    ABSL_ASSIGN_OR_RETURN(Quantized matrix, op.Receive(reply->quantized()));
    return UnpackReply{std::move(matrix), ToVector(reply->notes()), op.Describe(reply->run())};
  });
}

}  // namespace quantd::client
