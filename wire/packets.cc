#include "wire/packets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <system_error>
#include <utility>

#include "formats/status.h"

namespace quantd::wire {
namespace {

constexpr size_t kMaxPacketBytes = 4096;

absl::Status Closed() { return absl::UnavailableError("the other end has closed the local link"); }

// The system's view of a packet, with room for exactly one descriptor.
struct Envelope {
  explicit Envelope(std::string& text) : part{text.data(), text.size()} {}
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

absl::Status AwaitEvents(int socket, int16_t events, Deadline deadline) {
  for (pollfd source{.fd = socket, .events = events};;) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now()).count();
    if (left <= 0) return absl::DeadlineExceededError("the other end of the local link is late");
    if (poll(&source, 1, static_cast<int>(std::min<int64_t>(left, INT_MAX))) > 0) break;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<UniqueFd> ConnectToLocalSocket(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return InvalidArgument("local_socket is ", Quoted(path), ", too long for a socket's path");
  }
  path.copy(address.sun_path, path.size());
  UniqueFd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.get() >= 0 &&
      connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    return fd;
  }
  const std::string cause = std::generic_category().message(errno);
  return absl::UnavailableError(
      absl::StrCat("no daemon has ", Quoted(path), " as its --local-socket: ", cause));
}

absl::Status AwaitSocket(int socket, Deadline deadline) {
  return AwaitEvents(socket, POLLIN, deadline);
}

absl::Status SendPacket(int socket, std::string text, int attached, Deadline deadline) {
  Envelope envelope(text);
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &attached, sizeof(int));
  if (attached < 0) envelope.header.msg_controllen = 0;
  while (sendmsg(socket, &envelope.header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
    if (errno != EAGAIN) return Closed();
    ABSL_RETURN_IF_ERROR(AwaitEvents(socket, POLLOUT, deadline));
  }
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket, Deadline deadline) {
  ABSL_RETURN_IF_ERROR(AwaitSocket(socket, deadline));
  Packet packet{std::string(kMaxPacketBytes, '\0')};
  Envelope envelope(packet.text);
  const ssize_t size = recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (const cmsghdr* rights = size >= 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
      rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(int));
    packet.attached = UniqueFd(fd);
  }
  if (size <= 0) return Closed();
  packet.text.resize(size);
  return packet;
}

absl::Status SendAnswer(int socket, const absl::StatusOr<Packet>& answer, Deadline deadline) {
  const std::string code(1, static_cast<char>(answer.status().code()));
  return answer.ok()
             ? SendPacket(socket, code + answer->text, answer->attached.get(), deadline)
             : SendPacket(socket, absl::StrCat(code, answer.status().message()), -1, deadline);
}

absl::StatusOr<Packet> ReadAnswer(Packet packet) {
  const auto code = static_cast<absl::StatusCode>(packet.text.front());
  packet.text.erase(0, 1);
  if (code != absl::StatusCode::kOk) return absl::Status(code, packet.text);
  return packet;
}

}  // namespace quantd::wire
