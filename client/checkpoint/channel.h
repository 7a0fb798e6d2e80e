#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "client/checkpoint/json.h"
#include "formats/tensor.h"
#include "wire/segments.h"

namespace quantd::checkpoint {

// A stream socket that carries JSON objects, each after its length in 8 bytes. The bare elements of
// tensors pass through memory that both ends map, in pieces of its size. The sender writes a byte
// to the socket when a piece is there, and the receiver one when it has taken it. Aborted if the
// other end has gone.
class Channel {
 public:
  static constexpr size_t kPieceBytes = size_t{64} << 20;

  // The caller closes `socket`.
  Channel(int socket, wire::SharedMemory piece) : socket_(socket), piece_(std::move(piece)) {}

  absl::Status Send(const Json& message) const;
  absl::StatusOr<Json> Receive() const;
  absl::Status Send(const Tensor& tensor) const;
  // The result is a PlacedTensor.
  absl::StatusOr<Tensor> Receive(DType dtype, const Shape& shape) const;

 private:
  absl::Status Write(std::span<const std::byte> bytes) const;
  absl::Status Read(std::span<std::byte> bytes) const;

  int socket_;
  wire::SharedMemory piece_;
};

}  // namespace quantd::checkpoint
