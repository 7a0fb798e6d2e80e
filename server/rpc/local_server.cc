#include "server/rpc/local_server.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <list>
#include <system_error>
#include <utility>

#include "formats/status.h"
#include "server/log.h"
#include "server/rpc/local_requests.h"
#include "server/rpc/streamed_gemm.h"
#include "wire/local_link.h"
#include "wire/stack_arena.h"

namespace quantd::rpc {
namespace {

using engine::Clock;

constexpr std::string_view kRpc = "LocalGemm";
// Asking whether a caller has gone takes a system call. One who has only just called has not.
constexpr std::chrono::milliseconds kFreshCall(1);
// Links that have ended are cleared away this often.
constexpr int kReapMillis = 1000;
// How long to pause when descriptors or threads have run out. A link past --max-streams also gets
// only this long to send its greeting, before it is refused.
constexpr std::chrono::milliseconds kAcceptPause(100);

pid_t PeerProcess(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

}  // namespace

class LocalServer::Session final : public Caller {
 public:
  Session(std::unique_ptr<wire::LocalLink> link, pid_t process, const Backend& backend)
      : backend_(backend), link_(std::move(link)), process_(process), thread_([this] { Run(); }) {}
  ~Session() {
    stopping_ = true;
    link_->Interrupt();
  }

  bool ended() const { return ended_; }
  bool HasGone() const override {
    return Clock::now() - arrival_ > kFreshCall && link_->OtherEndHasGone();
  }
  std::string Address() const override { return absl::StrCat("pid:", process_); }

 private:
  void Run() {
    const absl::Status status = Serve();
    tenants_slot = {};
    link_->Close();
    if (absl::IsDeadlineExceeded(status)) ++backend_.traffic.stalled_streams;
    if (!status.ok() && !absl::IsUnavailable(status)) {
      LogThrottled(LogLevel::kWarning, "local_link_ended",
                   {{"peer", Address()}, {"message", status.message()}});
    }
    ended_ = true;
  }

  absl::Status Serve() {
    const metrics::Share slot(backend_.traffic.open_streams, 1);
    const bool is_one_too_many = slot.Exceeds(backend_.options.max_streams);
    ABSL_ASSIGN_OR_RETURN(
        wire::Packet first,
        wire::ReceivePacket(link_->socket(),
                            is_one_too_many ? Clock::now() + kAcceptPause : StallDeadline()));
    return LocalRequests::IsRequest(first.text) ? ServePackets(std::move(first), slot)
                                                : ServeRing(first.text, slot);
  }

  absl::Status ServePackets(wire::Packet packet, const metrics::Share& slot) {
    LocalRequests requests(backend_, *this, slot);
    while (!stopping_) {
      arrival_ = Clock::now();
      if (const auto answer = requests.Serve(std::exchange(packet, {}))) {
        ABSL_RETURN_IF_ERROR(wire::SendAnswer(link_->socket(), *answer, StallDeadline()));
      }
      if (!requests.is_admitted()) break;
      absl::StatusOr<wire::Packet> next;
      do {
        next = wire::ReceivePacket(link_->socket(), requests.ExpireSegments());
      } while (absl::IsDeadlineExceeded(next.status()));
      ABSL_ASSIGN_OR_RETURN(packet, std::move(next));
    }
    return absl::OkStatus();
  }

  absl::Status ServeRing(std::string_view greeting, const metrics::Share& slot) {
    const auto admit = [&](std::string_view shown) {
      token = backend_.credentials.Remember(shown);
      const absl::Status status = AdmitStream(backend_, *this, slot);
      return status.ok() ? status : Request(backend_, kRpc, *this).Finish(status);
    };
    ABSL_RETURN_IF_ERROR(
        link_->Welcome(greeting, admit, backend_.engine.instance_id(), StallDeadline()));
    while (!stopping_) {
      ABSL_RETURN_IF_ERROR(link_->AwaitFrame(Clock::time_point::max()));
      ABSL_ASSIGN_OR_RETURN(const std::string_view bytes, link_->Receive(StallDeadline()));
      arrival_ = Clock::now();
      wire::StackArena arena;
      auto& reply = arena.Make<v1::StreamGemmResponse>();
      absl::Status status =
          StreamedGemm(backend_, kRpc, *this, absl::MakeCordFromExternal(bytes, [] {}))
              .Answer(reply);
      ABSL_RETURN_IF_ERROR(link_->Send(reply, StallDeadline()));
      if (absl::IsUnauthenticated(status)) return status;
    }
    return absl::OkStatus();
  }

  Clock::time_point StallDeadline() const {
    return Clock::now() + std::chrono::ceil<Clock::duration>(backend_.options.stall_timeout);
  }

  const Backend& backend_;
  const std::unique_ptr<wire::LocalLink> link_;
  const pid_t process_;
  Clock::time_point arrival_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> ended_ = false;
  std::jthread thread_;  // Last, so that it starts after the rest and stops before it.
};

absl::StatusOr<std::unique_ptr<LocalServer>> LocalServer::Start(const std::string& path,
                                                                const Backend& backend) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd >= 0 && bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      chmod(path.c_str(), S_IRUSR | S_IWUSR | S_IRGRP | S_IWGRP) == 0 &&
      listen(fd, SOMAXCONN) == 0) {
    return std::unique_ptr<LocalServer>(new LocalServer(path, fd, backend));
  }
  const int error = errno;
  close(fd);
  return absl::ErrnoToStatus(error,
                             absl::StrCat("--local-socket: cannot listen on ", Quoted(path)));
}

LocalServer::LocalServer(std::string path, int socket, const Backend& backend)
    : path_(std::move(path)),
      socket_(socket),
      backend_(backend),
      acceptor_([this] { AcceptAll(); }) {}

LocalServer::~LocalServer() {
  unlink(path_.c_str());
  stopping_ = true;
  shutdown(socket_, SHUT_RDWR);
  acceptor_.join();
  close(socket_);
}

void LocalServer::AcceptAll() {
  const auto spin = std::chrono::ceil<std::chrono::nanoseconds>(backend_.options.busy_poll);
  std::list<Session> sessions;
  while (!stopping_) {
    sessions.remove_if([](const Session& session) { return session.ended(); });
    pollfd source{.fd = socket_, .events = POLLIN};
    if (poll(&source, 1, kReapMillis) <= 0 || stopping_) continue;
    try {
      const int fd = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC);
      if (fd < 0) throw std::system_error(errno, std::generic_category());
      sessions.emplace_back(std::make_unique<wire::LocalLink>(UniqueFd(fd), spin), PeerProcess(fd),
                            backend_);
    } catch (const std::system_error& error) {
      LogThrottled(LogLevel::kWarning, "local_link_refused", {{"message", error.what()}});
      std::this_thread::sleep_for(kAcceptPause);
    }
  }
}

}  // namespace quantd::rpc
