#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "client/checkpoint/json.h"
#include "formats/tensor.h"

namespace quantd::checkpoint {

// A stream socket that carries JSON objects, each after its length in 8 bytes, and the bare
// elements of tensors. Aborted if the other end has gone.
class Channel {
 public:
  // The caller closes `socket`.
  explicit Channel(int socket) : socket_(socket) {}

  absl::Status Send(const Json& message) const;
  absl::Status Send(std::span<const std::byte> bytes) const;
  absl::StatusOr<Json> Receive() const;
  absl::StatusOr<Tensor> Receive(DType dtype, const Shape& shape) const;

 private:
  int socket_;
};

}  // namespace quantd::checkpoint
