#include "server/rpc/local_requests.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "formats/status.h"

namespace quantd::rpc {
namespace {

std::string_view VerbOf(std::string_view text) { return text.substr(0, text.find(' ')); }

absl::Status Malformed(std::span<const std::string_view> words) {
  return InvalidArgument("the request ", Quoted(words.front()), " has ", words.size(),
                         " words, or a bad number; wire/packets.h has its form");
}

}  // namespace

bool LocalRequests::IsRequest(std::string_view text) {
  const std::string_view verb = VerbOf(text);
  return verb == wire::kMapRequest || verb == wire::kPoolRequest || verb == wire::kIssueRequest ||
         verb == wire::kFetchRequest;
}

std::optional<absl::StatusOr<wire::Packet>> LocalRequests::Serve(const wire::Packet& packet) {
  const std::vector<std::string_view> words = absl::StrSplit(packet.text, ' ');
  if (words.front() == wire::kUnmapRequest && words.size() == 3) {
    const auto held = holds_.find({std::string(words[1]), std::string(words[2])});
    if (held != holds_.end() && --held->second.count == 0) holds_.erase(held);
    return std::nullopt;
  }
  if (uint64_t number = 0; words.front() == wire::kReleaseRequest && words.size() == 2 &&
                           absl::SimpleAtoi(words[1], &number)) {
    if (pool_ != nullptr) pool_->Release(number);
    return std::nullopt;
  }
  if (!IsRequest(packet.text)) return Malformed(words);
  const bool maps = words.front() == wire::kMapRequest;
  caller_.token = backend_.credentials.Remember(words.back());
  Request request(backend_, maps ? "LocalMap" : "LocalSegment", caller_);
  wire::Packet answer;
  absl::Status status = Admit(request);
  if (status.ok()) {
    status = maps ? Map(request, words, answer)
                  : request.Run([&](Exchange& call) { return ServeSegments(call, words, answer); });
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

absl::Status LocalRequests::ServeSegments(Exchange& call, Words words, wire::Packet& answer) {
  constexpr uint64_t kMostNumber = uint64_t{1} << 56;
  const bool opens = words.front() == wire::kPoolRequest;
  uint64_t number = 0;
  if (words.size() != (opens ? 2 : 3) ||
      !(opens || (absl::SimpleAtoi(words[1], &number) && number <= kMostNumber))) {
    return Malformed(words);
  }
  if (pool_ != nullptr && !pool_->BelongsTo(call.tenant())) pool_.reset();
  if (opens && pool_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(pool_, backend_.segments->Open(call.tenant()));
  }
  if (pool_ == nullptr) {
    return absl::AbortedError(
        absl::StrCat("the connection has no pool of segments; open one with ", wire::kPoolRequest));
  }
  pool_->Renew();
  if (opens) {
    answer.text = pool_->id();
    return absl::OkStatus();
  }
  if (words.front() == wire::kIssueRequest) {
    ABSL_ASSIGN_OR_RETURN(const auto segment,
                          pool_->Issue(static_cast<int64_t>(number), call.tenant()));
    number = segment->number;
  }
  answer.text = absl::StrCat(number);
  ABSL_ASSIGN_OR_RETURN(answer.attached, pool_->TakeFile(number));
  return absl::OkStatus();
}

engine::Clock::time_point LocalRequests::ExpireSegments() {
  using engine::Clock;
  if (pool_ == nullptr) return Clock::time_point::max();
  if (pool_.use_count() > 1) pool_->Renew();  // A call is putting its results there.
  const Clock::time_point end =
      pool_->last_use() + std::chrono::ceil<Clock::duration>(backend_.engine.limits().buffer_lease);
  if (Clock::now() < end) return end;
  pool_.reset();
  return Clock::time_point::max();
}

}  // namespace quantd::rpc
