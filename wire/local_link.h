// The local path: messages between two processes of one machine, through shared memory.
//
// A client sends a packet (packets.h) of kLocalGreeting and its token, if it has one. With the
// answer OK comes a memfd that the daemon made and sealed against resizing:
//
//   bytes 0 to 191     the ring of requests:  written, read, reader_asleep; a uint64 every 64 bytes
//   bytes 192 to 383   the ring of replies, likewise
//   bytes 384 to 447   the daemon's `instance_id`, padded with zeros
//   from byte 4096     kRingBytes of requests, then kRingBytes of replies
//
// A client refuses a link whose `instance_id` is not that of GetServerInfo at its address.
//
// `written` and `read` count bytes since the start. A frame is a uint32 size and a
// StreamGemmRequest or StreamGemmResponse, and passes through in pieces if it is larger than the
// ring. An end that has nothing to do spins for a while, then sets `reader_asleep` of the ring that
// it reads and sleeps on the socket. Whoever moves a counter while the other sleeps sends it a
// byte. Closing the socket ends the link.

#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/unique_fd.h"
#include "wire/segments.h"

namespace google::protobuf {
class MessageLite;
}  // namespace google::protobuf

namespace quantd::wire {

inline constexpr std::string_view kLocalGreeting = "quantd-local-1 ";

// One end. It trusts nothing in the shared memory: it keeps its own counters, checks the other's,
// and copies a frame out before anyone looks at it. After a failure the link is of no more use.
// One thread at a time may use it, and any may call Interrupt.
class LocalLink {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kRingBytes = 256 << 10;
  static constexpr size_t kMaxFrameBytes = 4 << 20;

  // Takes over a connected socket. Waits begin with `spin` of spinning.
  LocalLink(UniqueFd socket, std::chrono::nanoseconds spin)
      : socket_(std::move(socket)), spin_(spin) {}
  LocalLink(const LocalLink&) = delete;
  LocalLink& operator=(const LocalLink&) = delete;

  // The client's side of the handshake.
  static absl::StatusOr<std::unique_ptr<LocalLink>> Connect(const std::string& path,
                                                            std::string_view token,
                                                            std::chrono::nanoseconds spin,
                                                            Clock::time_point deadline);
  // The daemon's, once it has read `greeting` from socket(). `admit` judges the token.
  absl::Status Welcome(std::string_view greeting,
                       absl::FunctionRef<absl::Status(std::string_view token)> admit,
                       std::string_view instance_id, Clock::time_point deadline);
  int socket() const { return socket_.get(); }
  // For the client: the `instance_id` of the daemon that answered.
  const std::string& instance_id() const { return instance_id_; }

  // Failures are DeadlineExceeded, Unavailable if the other end has gone, and DataLoss if it has
  // broken the rules.
  absl::Status Send(const google::protobuf::MessageLite& message, Clock::time_point deadline);
  // Returns when a frame has begun to arrive.
  absl::Status AwaitFrame(Clock::time_point deadline);
  // The bytes are good until the next Send or Receive.
  absl::StatusOr<std::string_view> Receive(Clock::time_point deadline);

  // Costs a system call.
  bool OtherEndHasGone() const;
  // Makes this end's waits fail, now and from now on. What it sends still arrives.
  void Interrupt() const;
  // Tells the other end that this one has gone.
  void Close() const;

 private:
  struct Ring;

  absl::Status Map(const UniqueFd& memory, bool is_daemon);
  absl::Status Read(char* bytes, size_t size, Clock::time_point deadline);
  absl::Status Await(absl::FunctionRef<bool()> ready, Clock::time_point deadline);
  void Publish(size_t size);
  void Release();
  void Wake() const;
  char* Scratch(size_t size);

  const UniqueFd socket_;
  const std::chrono::nanoseconds spin_;
  SharedMemory mapping_;
  char* memory_ = nullptr;
  Ring* in_ = nullptr;
  Ring* out_ = nullptr;
  const char* in_bytes_ = nullptr;
  char* out_bytes_ = nullptr;
  uint64_t read_ = 0;
  uint64_t released_ = 0;  // How much of that the other end knows of.
  uint64_t written_ = 0;
  std::string scratch_;
  std::string instance_id_;
};

}  // namespace quantd::wire
