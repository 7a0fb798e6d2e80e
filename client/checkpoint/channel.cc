#include "client/checkpoint/channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <string>

#include "formats/placement.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// `move` is send or recv for what is left.
template <typename Byte, typename Move>
absl::Status MoveAll(std::span<Byte> bytes, const Move& move) {
  while (!bytes.empty()) {
    const ssize_t count = move(bytes);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return absl::AbortedError("the process that runs the model has ended");
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Channel::Write(std::span<const std::byte> bytes) const {
  return MoveAll(bytes,
                 [&](auto left) { return send(socket_, left.data(), left.size(), MSG_NOSIGNAL); });
}

absl::Status Channel::Read(std::span<std::byte> bytes) const {
  return MoveAll(bytes,
                 [&](auto left) { return recv(socket_, left.data(), left.size(), MSG_WAITALL); });
}

absl::Status Channel::Send(const Json& message) const {
  const std::string text = message.dump();
  const int64_t size = std::ssize(text);
  ABSL_RETURN_IF_ERROR(Write(std::as_bytes(std::span(&size, 1))));
  return Write(std::as_bytes(std::span(text)));
}

absl::StatusOr<Json> Channel::Receive() const {
  int64_t size = 0;
  ABSL_RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(&size, 1))));
  std::string text(size, '\0');
  ABSL_RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(text))));
  return ParseJsonObject(text);
}

absl::Status Channel::Send(const Tensor& tensor) const {
  std::array<std::byte, 1> signal = {};
  for (std::span left = tensor.bytes(); !left.empty();) {
    const size_t size = std::min(left.size(), piece_.bytes().size());
    CopyBytes(piece_.bytes().data(), left.first(size));
    ABSL_RETURN_IF_ERROR(Write(signal));
    ABSL_RETURN_IF_ERROR(Read(signal));
    left = left.subspan(size);
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Channel::Receive(DType dtype, const Shape& shape) const {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, PlacedTensor(dtype, shape));
  std::array<std::byte, 1> signal = {};
  for (std::span left(tensor.mutable_data<std::byte>(), tensor.size_bytes()); !left.empty();) {
    const size_t size = std::min(left.size(), piece_.bytes().size());
    ABSL_RETURN_IF_ERROR(Read(signal));
    CopyBytes(left.data(), piece_.bytes().first(size));
    ABSL_RETURN_IF_ERROR(Write(signal));
    left = left.subspan(size);
  }
  return tensor;
}

}  // namespace quantd::checkpoint
