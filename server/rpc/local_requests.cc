#include "server/rpc/local_requests.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd::rpc {
namespace {

std::string_view VerbOf(std::string_view text) { return text.substr(0, text.find(' ')); }

absl::Status Malformed(std::span<const std::string_view> words) {
  return InvalidArgument("the request ", Quoted(words.front()), " has ", words.size(),
                         " words, or a bad number; wire/packets.h has its form");
}

// On several threads, since one copies at a fraction of the pace of memory.
absl::Status ReadInto(std::span<std::byte> to, const UniqueFd& file, int64_t start) {
  constexpr int64_t kPieceBytes = 1 << 20;
  std::atomic<bool> is_whole = true;
  ParallelFor(CeilDiv(std::ssize(to), kPieceBytes), kPieceBytes, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kPieceBytes;
    const int64_t size = std::min(end * kPieceBytes, std::ssize(to)) - first;
    if (pread(file.get(), to.data() + first, size, start + first) != size) is_whole = false;
  });
  if (is_whole) return absl::OkStatus();
  return InvalidArgument("the memfd does not have ", to.size(), " bytes from ", start,
                         "; make it larger");
}

}  // namespace

bool LocalRequests::IsRequest(std::string_view text) {
  return VerbOf(text) == wire::kMapRequest || VerbOf(text) == wire::kWriteRequest;
}

std::optional<absl::StatusOr<wire::Packet>> LocalRequests::Serve(const wire::Packet& packet) {
  const std::vector<std::string_view> words = absl::StrSplit(packet.text, ' ');
  if (words.front() == wire::kUnmapRequest && words.size() == 3) {
    const auto held = holds_.find({std::string(words[1]), std::string(words[2])});
    if (held != holds_.end() && --held->second.count == 0) holds_.erase(held);
    return std::nullopt;
  }
  if (!IsRequest(packet.text)) return Malformed(words);
  const bool maps = words.front() == wire::kMapRequest;
  caller_.token = backend_.credentials.Remember(words.back());
  Request request(backend_, maps ? "LocalMap" : "LocalWrite", caller_);
  wire::Packet answer;
  absl::Status status = Admit(request);
  if (status.ok()) {
    status = maps ? Map(request, words, answer) : Write(request, words, packet.attached);
  }
  status = request.Finish(status);
  if (!status.ok()) return status;
  return answer;
}

absl::Status LocalRequests::Admit(Request& request) {
  if (!is_admitted_) {
    ABSL_RETURN_IF_ERROR(AdmitStream(backend_, caller_, slot_));
  }
  is_admitted_ = true;
  return request.Admit();
}

absl::Status LocalRequests::Map(Request& request, Words words, wire::Packet& answer) {
  if (words.size() != 4) return Malformed(words);
  if (!backend_.options.share_weights) {
    return absl::FailedPreconditionError(
        "the daemon shares no weights; start it with --share-weights, or load a copy");
  }
  if (!request.CheckMayWrite().ok()) {
    return absl::PermissionDeniedError(
        "the token is read-only, and whoever maps a weight could change it; load a copy");
  }
  return request.Run([&](Exchange& call) -> absl::Status {
    const engine::WeightKey key{engine::WeightKey::Kind::kId, words[2]};
    ABSL_ASSIGN_OR_RETURN(engine::Mapping mapping, call.engine().Map(key, words[1], call));
    Holds& holds = holds_[{std::string(words[1]), std::string(words[2])}];
    if (holds.count++ == 0) holds.hold = std::move(mapping.hold);
    answer = {std::move(mapping.exported.layout), std::move(mapping.exported.memory)};
    return absl::OkStatus();
  });
}

absl::Status LocalRequests::Write(Request& request, Words words, const UniqueFd& file) {
  uint64_t offset = 0;
  uint32_t start = 0;
  uint32_t size = 0;
  if (words.size() != 6 || !absl::SimpleAtoi(words[2], &offset) ||
      !absl::SimpleAtoi(words[3], &start) || !absl::SimpleAtoi(words[4], &size)) {
    return Malformed(words);
  }
  // Only files in memory have seals. A read of any other could wait for good.
  if (fcntl(file.get(), F_GET_SEALS) < 0) {
    return InvalidArgument("the request brings no memfd; send one along");
  }
  return request.Run([&](Exchange& call) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<engine::Buffer> buffer, call.FindBuffer(words[1]));
    return buffer->Write(offset, size,
                         [&](std::span<std::byte> range) { return ReadInto(range, file, start); });
  });
}

}  // namespace quantd::rpc
