#include "client/checkpoint/channel.h"

#include <sys/socket.h>

#include <cerrno>
#include <nlohmann/json.hpp>
#include <string>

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

absl::Status Channel::Send(std::span<const std::byte> bytes) const {
  return MoveAll(bytes,
                 [&](auto left) { return send(socket_, left.data(), left.size(), MSG_NOSIGNAL); });
}

absl::Status Channel::Send(const Json& message) const {
  const std::string text = message.dump();
  const int64_t size = std::ssize(text);
  ABSL_RETURN_IF_ERROR(Send(std::as_bytes(std::span(&size, 1))));
  return Send(std::as_bytes(std::span(text)));
}

absl::StatusOr<Tensor> Channel::Receive(DType dtype, const Shape& shape) const {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, shape));
  ABSL_RETURN_IF_ERROR(
      MoveAll(std::span(tensor.mutable_data<std::byte>(), tensor.size_bytes()),
              [&](auto left) { return recv(socket_, left.data(), left.size(), MSG_WAITALL); }));
  return tensor;
}

absl::StatusOr<Json> Channel::Receive() const {
  ABSL_ASSIGN_OR_RETURN(const Tensor size, Receive(DType::kInt64, {1}));
  ABSL_ASSIGN_OR_RETURN(const Tensor text, Receive(DType::kUInt8, {*size.data<int64_t>()}));
  return ParseJsonObject({text.data<char>(), text.bytes().size()});
}

}  // namespace quantd::checkpoint
