#include "wire/local_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "formats/status.h"
#include "google/protobuf/message_lite.h"
#include "wire/latency.h"
#include "wire/packets.h"

namespace quantd::wire {

struct LocalLink::Ring {
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  alignas(64) std::atomic<uint64_t> reader_asleep;
};

namespace {

constexpr size_t kInstanceIdOffset = 384;
constexpr size_t kInstanceIdBytes = 64;
constexpr size_t kHeaderBytes = 4096;
constexpr size_t kMemoryBytes = kHeaderBytes + 2 * LocalLink::kRingBytes;

absl::Status Gone() { return absl::UnavailableError("the other end has closed the local link"); }
absl::Status Broken() { return absl::DataLossError("the local link's ring makes no sense"); }

constexpr size_t kLineBytes = 64;
constexpr size_t kMostHintedBytes = 32 << 10;

// Moves a frame to the shared cache, which the other end reads sooner than this core's own.
// Processors without this instruction take it for a no-op.
void DemoteLines(const char* frame, size_t size) {
  for (size_t offset = 0; offset < std::min(size, kMostHintedBytes); offset += kLineBytes) {
    asm("cldemote %0" : : "m"(frame[offset]));
  }
}

// The next frame is likely to be as long as the last. Its cache lines were last read by the other
// end's core, and taking them back can be done now, while nobody waits for this end.
void ClaimLines(const char* ring, uint64_t start, size_t size) {
  // The first line holds the end of the frame that is being read.
  for (size_t offset = kLineBytes; offset < std::min(size, kMostHintedBytes);
       offset += kLineBytes) {
    asm("prefetchw %0" : : "m"(ring[(start + offset) % LocalLink::kRingBytes]));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalLink>> LocalLink::Connect(const std::string& path,
                                                              std::string_view token,
                                                              std::chrono::nanoseconds spin,
                                                              Clock::time_point deadline) {
  ABSL_ASSIGN_OR_RETURN(UniqueFd socket, ConnectToLocalSocket(path));
  auto link = std::make_unique<LocalLink>(std::move(socket), spin);
  ABSL_RETURN_IF_ERROR(
      SendPacket(link->socket(), absl::StrCat(kLocalGreeting, token), /*attached=*/-1, deadline));
  ABSL_ASSIGN_OR_RETURN(Packet packet, ReceivePacket(link->socket(), deadline));
  ABSL_ASSIGN_OR_RETURN(const Packet answer, ReadAnswer(std::move(packet)));
  ABSL_RETURN_IF_ERROR(link->Map(answer.attached, /*is_daemon=*/false));
  const char* id = link->memory_ + kInstanceIdOffset;
  link->instance_id_.assign(id, strnlen(id, kInstanceIdBytes));
  return link;
}

absl::Status LocalLink::Welcome(std::string_view greeting,
                                absl::FunctionRef<absl::Status(std::string_view token)> admit,
                                std::string_view instance_id, Clock::time_point deadline) {
  const absl::StatusOr<Packet> answer = [&]() -> absl::StatusOr<Packet> {
    if (!absl::ConsumePrefix(&greeting, kLocalGreeting)) {
      return absl::UnimplementedError(
          absl::StrCat("the greeting does not start with ", Quoted(kLocalGreeting)));
    }
    ABSL_RETURN_IF_ERROR(admit(greeting));
    ABSL_ASSIGN_OR_RETURN(UniqueFd memory, MakeSealedMemory(kMemoryBytes));
    ABSL_RETURN_IF_ERROR(Map(memory, /*is_daemon=*/true));
    instance_id.copy(memory_ + kInstanceIdOffset, kInstanceIdBytes);
    return Packet{.attached = std::move(memory)};
  }();
  const absl::Status sent = SendAnswer(socket(), answer, deadline);
  return answer.ok() ? sent : answer.status();
}

absl::Status LocalLink::Map(const UniqueFd& memory, bool is_daemon) {
  ABSL_ASSIGN_OR_RETURN(mapping_, SharedMemory::Map(memory));
  if (mapping_.bytes().size() != kMemoryBytes) return Broken();
  void* mapped = mapping_.bytes().data();
  memory_ = static_cast<char*>(mapped);
  const int in = is_daemon ? 0 : 1;
  in_ = static_cast<Ring*>(mapped) + in;
  out_ = static_cast<Ring*>(mapped) + (1 - in);
  in_bytes_ = memory_ + kHeaderBytes + in * kRingBytes;
  out_bytes_ = memory_ + kHeaderBytes + (1 - in) * kRingBytes;
  return absl::OkStatus();
}

char* LocalLink::Scratch(size_t size) {
  // A link that has sent its frame keeps no more than a ring's worth.
  if (size > scratch_.size() || (scratch_.size() > kRingBytes && size <= kRingBytes)) {
    std::string(size, '\0').swap(scratch_);
  }
  return scratch_.data();
}

absl::Status LocalLink::Send(const google::protobuf::MessageLite& message,
                             Clock::time_point deadline) {
  const auto size = static_cast<uint32_t>(message.ByteSizeLong());
  size_t left = sizeof(size) + size;
  const auto write_frame = [&](char* to) {
    std::memcpy(to, &size, sizeof(size));
    std::ignore =
        message.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(to + sizeof(size)));
  };
  // Most frames find the ring empty, and room before its end. Serializing reads nothing back.
  if (out_->read == written_ && left <= kRingBytes - written_ % kRingBytes) {
    char* frame = out_bytes_ + written_ % kRingBytes;
    write_frame(frame);
    Publish(left);
    DemoteLines(frame, left);
    ClaimLines(out_bytes_, written_, left);
    Scratch(0);
    return absl::OkStatus();
  }
  char* bytes = Scratch(left);
  write_frame(bytes);
  while (left > 0) {
    uint64_t unread = 0;
    ABSL_RETURN_IF_ERROR(Await(
        [&] {
          unread = written_ - out_->read;
          return unread != kRingBytes;
        },
        deadline));
    if (unread > kRingBytes) return Broken();
    const size_t start = written_ % kRingBytes;
    const size_t piece = std::min({left, kRingBytes - unread, kRingBytes - start});
    std::memcpy(out_bytes_ + start, bytes, piece);
    bytes += piece;
    left -= piece;
    Publish(piece);
  }
  Scratch(0);
  return absl::OkStatus();
}

void LocalLink::Publish(size_t size) {
  out_->written = written_ += size;
  Wake();
}

absl::Status LocalLink::AwaitFrame(Clock::time_point deadline) {
  return Await([&] { return in_->written != read_; }, deadline);
}

absl::Status LocalLink::Read(char* bytes, size_t size, Clock::time_point deadline) {
  while (size > 0) {
    ABSL_RETURN_IF_ERROR(AwaitFrame(deadline));
    const uint64_t unread = in_->written - read_;
    if (unread > kRingBytes) return Broken();
    const size_t start = read_ % kRingBytes;
    const size_t piece = std::min({size, unread, kRingBytes - start});
    std::memcpy(bytes, in_bytes_ + start, piece);
    bytes += piece;
    size -= piece;
    read_ += piece;
    if (size > 0) Release();
  }
  return absl::OkStatus();
}

// Waits for a cache line of the other end's, so it is done once for a frame that came whole.
void LocalLink::Release() {
  const uint64_t previous = std::exchange(released_, read_);
  in_->read = read_;
  // Only a writer that has filled the ring waits for this.
  if (in_->written - previous == kRingBytes) Wake();
}

absl::StatusOr<std::string_view> LocalLink::Receive(Clock::time_point deadline) {
  uint32_t size = 0;
  ABSL_RETURN_IF_ERROR(Read(reinterpret_cast<char*>(&size), sizeof(size), deadline));
  if (size > kMaxFrameBytes) return Broken();
  char* bytes = Scratch(size);
  ABSL_RETURN_IF_ERROR(Read(bytes, size, deadline));
  Release();
  return std::string_view(bytes, size);
}

// Either the other end sees that we sleep, or we see what it has done: both store, then load.
absl::Status LocalLink::Await(absl::FunctionRef<bool()> ready, Clock::time_point deadline) {
  if (ready() || SpinUntil(spin_, ready)) return absl::OkStatus();
  in_->reader_asleep = 1;
  const absl::Cleanup awake = [&] { in_->reader_asleep = 0; };
  while (!ready()) {
    ABSL_RETURN_IF_ERROR(AwaitSocket(socket(), deadline));
    char bell = 0;
    const ssize_t size = recv(socket(), &bell, 1, MSG_DONTWAIT);
    const bool ended = size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR);
    if (ended && !ready()) return Gone();
  }
  return absl::OkStatus();
}

// If the socket is full, the other end has bytes enough to wake it.
void LocalLink::Wake() const {
  if (out_->reader_asleep != 0) send(socket(), "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

bool LocalLink::OtherEndHasGone() const {
  pollfd source{.fd = socket()};
  return poll(&source, 1, /*timeout=*/0) > 0;
}

void LocalLink::Interrupt() const { shutdown(socket(), SHUT_RD); }

void LocalLink::Close() const { shutdown(socket(), SHUT_RDWR); }

}  // namespace quantd::wire
