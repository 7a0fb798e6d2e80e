// Packets on the daemon's --local-socket, which is of the type SOCK_SEQPACKET. Needs no protobuf.
//
// The daemon's answer to a packet is one byte, a gRPC status code, and then that status's message
// or, with OK, what was asked for. Either may bring one descriptor along.
//
// A connection that starts with kLocalGreeting is a ring of Gemm calls (local_link.h). Any other
// takes the requests below, one after another. Their words have a space between them, and the token
// is empty if the caller has none.

#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/unique_fd.h"

namespace quantd::wire {

// SHARING_KEY WEIGHT_ID TOKEN. The answer is an ExportedWeight. The daemon holds the weight for the
// caller until an unmap, or the end of the connection.
inline constexpr std::string_view kMapRequest = "quantd-map-1";
// SHARING_KEY WEIGHT_ID. It ends one hold, and has no answer.
inline constexpr std::string_view kUnmapRequest = "quantd-unmap-1";
// TOKEN. The answer is the id of the connection's pool of segments (segments.h), which is opened if
// there is none, and else renewed. UNIMPLEMENTED means that this daemon issues none.
inline constexpr std::string_view kPoolRequest = "quantd-pool-1";
// SIZE TOKEN. The answer is the number of a new segment of at least so many bytes, with its memfd.
inline constexpr std::string_view kIssueRequest = "quantd-issue-1";
// NUMBER TOKEN. The answer brings the memfd of a segment that the daemon has added for a result.
inline constexpr std::string_view kFetchRequest = "quantd-fetch-1";
// NUMBER. It takes a segment out of the pool, and has no answer.
inline constexpr std::string_view kReleaseRequest = "quantd-release-1";

using Deadline = std::chrono::steady_clock::time_point;

struct Packet {
  std::string text;
  UniqueFd attached;
};

// Failures are DeadlineExceeded, or Unavailable if there is no other end.
absl::StatusOr<UniqueFd> ConnectToLocalSocket(const std::string& path);
// Returns when there is something to read, or the other end has gone.
absl::Status AwaitSocket(int socket, Deadline deadline);
// `attached` goes along unless it is negative.
absl::Status SendPacket(int socket, std::string text, int attached, Deadline deadline);
absl::StatusOr<Packet> ReceivePacket(int socket, Deadline deadline);

absl::Status SendAnswer(int socket, const absl::StatusOr<Packet>& answer, Deadline deadline);
// What a packet from the daemon says.
absl::StatusOr<Packet> ReadAnswer(Packet packet);

}  // namespace quantd::wire
