#include "library/daemon_link.h"

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "formats/status.h"

namespace quantd::library {
namespace {

// A daemon that takes longer to read keeps the hold until the connection ends.
constexpr std::chrono::seconds kUnmapTimeout(1);

struct Link {
  // Once an answer has failed to come, it could still, and would pass for the next one.
  bool IsUsable() const {
    pollfd source{.fd = socket.get()};
    return !has_missed_answer && poll(&source, 1, /*timeout=*/0) == 0;
  }

  absl::StatusOr<wire::Packet> Ask(std::string text, wire::Deadline deadline) {
    const std::scoped_lock lock(asking);
    if (has_missed_answer) return absl::UnavailableError("the daemon has stopped answering");
    ABSL_RETURN_IF_ERROR(wire::SendPacket(socket.get(), std::move(text), -1, deadline));
    absl::StatusOr<wire::Packet> packet = wire::ReceivePacket(socket.get(), deadline);
    has_missed_answer = !packet.ok();
    return packet.ok() ? wire::ReadAnswer(*std::move(packet)) : packet.status();
  }

  UniqueFd socket;
  std::mutex asking;
  std::atomic<bool> has_missed_answer = false;
};

absl::StatusOr<std::shared_ptr<Link>> LinkTo(const std::string& path) {
  static std::mutex mutex;
  static absl::NoDestructor<std::map<std::string, std::weak_ptr<Link>>> links;
  const std::scoped_lock lock(mutex);
  std::erase_if(*links, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Link> link = (*links)[path].lock();
  if (link != nullptr && link->IsUsable()) return link;
  link = std::make_shared<Link>();
  ABSL_ASSIGN_OR_RETURN(link->socket, wire::ConnectToLocalSocket(path));
  (*links)[path] = link;
  return link;
}

}  // namespace

absl::StatusOr<HeldWeight> RequestMapping(const MapRequest& request,
                                          const std::string& sharing_key) {
  if (!std::ranges::all_of(request.weight_id, absl::ascii_isgraph)) {
    return InvalidArgument("weight_id is ", Quoted(request.weight_id), "; use a weight's id");
  }
  if (!std::ranges::all_of(request.token, absl::ascii_isgraph)) {
    return InvalidArgument("token is not one word of ASCII; give the token alone");
  }
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Link> link, LinkTo(request.local_socket));
  const std::string weight = absl::StrCat(" ", sharing_key, " ", request.weight_id);
  ABSL_ASSIGN_OR_RETURN(
      wire::Packet answer,
      link->Ask(absl::StrCat(wire::kMapRequest, weight, " ", request.token), request.deadline));
  const auto unmap = [link, weight](const void*) {
    wire::SendPacket(link->socket.get(), absl::StrCat(wire::kUnmapRequest, weight), -1,
                     wire::Deadline::clock::now() + kUnmapTimeout)
        .IgnoreError();
  };
  return HeldWeight{{std::move(answer.attached), std::move(answer.text)}, {nullptr, unmap}};
}

}  // namespace quantd::library
