#include "client/cpp/segments.h"

#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <iterator>
#include <ranges>

#include "absl/strings/numbers.h"
#include "client/cpp/connection.h"
#include "formats/status.h"

namespace quantd::client {
namespace {

// Calls and tensors may hold this much. Beyond it, results are copied out of their segments.
constexpr int64_t kMostHeldBytes = int64_t{2} << 30;
constexpr size_t kMostHeldSegments = 512;
constexpr int64_t kMostIdleBytes = int64_t{1} << 30;
// Pinning gigabytes takes seconds.
constexpr std::chrono::seconds kAnswerTimeout(60);
constexpr std::chrono::seconds kCloseTimeout(5);
constexpr std::chrono::seconds kReopenPause(1);

// A child has the tensors of its parent's segments too, which must then not be overwritten.
struct Forks {
  std::atomic<int> begun = 0;  // By this process and its ancestors.
  std::atomic<int> depth = 0;  // The number of those ancestors.
};

Forks& AllForks() {
  static Forks forks;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { ++forks.begun; }, nullptr, [] { ++forks.depth; });
  return forks;
}

}  // namespace

absl::StatusOr<std::shared_ptr<SegmentPool>> SegmentPool::Open(const Connection& connection) {
  ABSL_ASSIGN_OR_RETURN(UniqueFd socket,
                        wire::ConnectToLocalSocket(connection.options().local_socket));
  auto pool = std::make_shared<SegmentPool>(std::move(socket));
  ABSL_ASSIGN_OR_RETURN(wire::Packet answer, pool->Ask(connection, wire::kPoolRequest));
  pool->id_ = std::move(answer.text);
  return pool;
}

absl::StatusOr<wire::Packet> SegmentPool::Ask(const Connection& connection,
                                              std::string_view request) {
  const std::scoped_lock lock(asking_);
  const Clock::time_point deadline =
      std::min(connection.NewDeadline(), Clock::now() + kAnswerTimeout);
  const absl::Status sent = wire::SendPacket(
      socket_.get(), absl::StrCat(request, " ", connection.Token()), /*attached=*/-1, deadline);
  absl::StatusOr<wire::Packet> packet =
      sent.ok() ? wire::ReceivePacket(socket_.get(), deadline) : sent;
  if (packet.ok()) return wire::ReadAnswer(*std::move(packet));
  Close(/*waits=*/false);  // A late answer would be taken for that of the next request.
  return packet;
}

bool SegmentPool::IsAlive(const Connection& connection, std::chrono::duration<double> lease) {
  const Clock::time_point now = Clock::now();
  if (!is_open_ || now - last_use_.load() < lease / 2) return is_open_;
  const absl::StatusOr<wire::Packet> answer = Ask(connection, wire::kPoolRequest);
  answer.ok() && answer->text == id_ ? NoteUse(now) : Close(/*waits=*/false);
  return is_open_;
}

void SegmentPool::Close(bool waits) {
  is_open_ = false;
  shutdown(socket_.get(), waits ? SHUT_WR : SHUT_RDWR);
  ReleaseIdle(0);
  if (!waits) return;
  const std::scoped_lock lock(asking_);
  wire::AwaitSocket(socket_.get(), Clock::now() + kCloseTimeout).IgnoreError();
}

bool SegmentPool::has_segments() const {
  const std::scoped_lock lock(mutex_);
  return !all_.empty();
}

SegmentLease SegmentPool::Take(const Connection& connection, int64_t size, int64_t most) {
  {
    const std::scoped_lock lock(mutex_);
    for (auto at = idle_.lower_bound(size); at != idle_.end() && at->first <= most; ++at) {
      if (!at->second.empty()) return Lease(TakeIdle(at->second));
    }
  }
  const std::string request = absl::StrCat(wire::kIssueRequest, " ", size);
  absl::StatusOr<SegmentLease> segment = Add(connection, request);
  if (absl::IsResourceExhausted(segment.status()) && ReleaseIdle(0)) {
    segment = Add(connection, request);
  }
  if (!segment.ok() && !absl::IsResourceExhausted(segment.status())) Close(/*waits=*/false);
  return segment.value_or(nullptr);
}

std::vector<SegmentLease> SegmentPool::TakeOneOfEachSize() {
  std::vector<SegmentLease> segments;
  const std::scoped_lock lock(mutex_);
  for (auto& [size, idle] : idle_) {
    if (!idle.empty()) segments.push_back(Lease(TakeIdle(idle)));
  }
  return segments;
}

SegmentLease SegmentPool::Fetch(const Connection& connection, uint64_t number) {
  const absl::StatusOr<SegmentLease> segment =
      Add(connection, absl::StrCat(wire::kFetchRequest, " ", number));
  if (!segment.ok()) Close(/*waits=*/false);
  return segment.value_or(nullptr);
}

bool SegmentPool::MayHold() const {
  const std::scoped_lock lock(mutex_);
  return all_bytes_ - idle_bytes_ <= kMostHeldBytes &&
         all_.size() - idle_count_ <= kMostHeldSegments;
}

std::optional<std::pair<uint64_t, int64_t>> SegmentPool::Locate(
    std::span<const std::byte> bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto after = all_.upper_bound(bytes.data());
  if (after == all_.begin()) return std::nullopt;
  const Segment& segment = *std::prev(after)->second;
  const std::optional<int64_t> offset = segment.memory.OffsetOf(bytes);
  return offset ? std::optional(std::pair(segment.number, *offset)) : std::nullopt;
}

void SegmentPool::Spoil(uint64_t number) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [address, segment] : all_) {
    if (segment->number == number) segment->is_spoiled = true;
  }
}

absl::StatusOr<SegmentLease> SegmentPool::Add(const Connection& connection,
                                              std::string_view request) {
  ABSL_ASSIGN_OR_RETURN(const wire::Packet answer, Ask(connection, request));
  auto segment = std::make_unique<Segment>();
  absl::StatusOr<wire::SharedMemory> memory = wire::SharedMemory::Map(answer.attached);
  if (!memory.ok() || !absl::SimpleAtoi(answer.text, &segment->number)) {
    return absl::UnavailableError("this process cannot map the daemon's segment");
  }
  segment->memory = *std::move(memory);
  ReleaseIdle(kMostIdleBytes);
  const std::scoped_lock lock(mutex_);
  all_[segment->memory.bytes().data()] = segment.get();
  all_bytes_ += segment->memory.size();
  return Lease(std::move(segment));
}

std::unique_ptr<Segment> SegmentPool::TakeIdle(std::vector<std::unique_ptr<Segment>>& idle) {
  std::unique_ptr<Segment> segment = std::move(idle.back());
  idle.pop_back();
  idle_bytes_ -= segment->memory.size();
  --idle_count_;
  return segment;
}

SegmentLease SegmentPool::Lease(std::unique_ptr<Segment> segment) {
  const Forks& forks = AllForks();
  return {segment.release(), [pool = weak_from_this(), begun = forks.begun.load(),
                              depth = forks.depth.load()](Segment* ended) {
            std::unique_ptr<Segment> own(ended);
            const std::shared_ptr<SegmentPool> live = pool.lock();
            if (live == nullptr || depth != AllForks().depth) return;
            const bool may_be_reused = begun == AllForks().begun && !own->is_spoiled;
            live->GiveBack(std::move(own), may_be_reused);
          }};
}

void SegmentPool::GiveBack(std::unique_ptr<Segment> segment, bool may_be_reused) {
  if (!may_be_reused || !is_open_) return Release(*segment);
  const std::scoped_lock lock(mutex_);
  idle_bytes_ += segment->memory.size();
  ++idle_count_;
  std::vector<std::unique_ptr<Segment>>& idle = idle_[segment->memory.size()];
  idle.push_back(std::move(segment));
}

bool SegmentPool::ReleaseIdle(int64_t most_bytes) {
  std::vector<std::unique_ptr<Segment>> released;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [size, idle] : std::views::reverse(idle_)) {
      while (idle_bytes_ > most_bytes && !idle.empty()) released.push_back(TakeIdle(idle));
    }
  }
  for (const std::unique_ptr<Segment>& segment : released) Release(*segment);
  return !released.empty();
}

void SegmentPool::Release(const Segment& segment) {
  if (is_open_) {
    wire::SendPacket(socket_.get(), absl::StrCat(wire::kReleaseRequest, " ", segment.number),
                     /*attached=*/-1, Clock::now() + kCloseTimeout)
        .IgnoreError();
  }
  const std::scoped_lock lock(mutex_);
  all_.erase(segment.memory.bytes().data());
  all_bytes_ -= segment.memory.size();
}

void Segments::SetLease(std::chrono::duration<double> lease) {
  const std::scoped_lock lock(mutex_);
  lease_ = lease;
}

std::shared_ptr<SegmentPool> Segments::Pool() {
  if (connection_.options().local_socket.empty() || connection_.IsInherited()) return nullptr;
  const std::scoped_lock lock(mutex_);
  if (pool_ != nullptr && pool_->IsAlive(connection_, lease_)) return pool_;
  if (Clock::now() < next_try_) return nullptr;
  const absl::StatusOr<std::shared_ptr<SegmentPool>> pool = SegmentPool::Open(connection_);
  if (!pool.ok()) {
    next_try_ = absl::IsUnimplemented(pool.status()) ? Clock::time_point::max()
                                                     : Clock::now() + kReopenPause;
  }
  return pool_ = pool.value_or(nullptr);
}

std::optional<Tensor> Segments::Place(DType dtype, const Shape& shape) {
  const int64_t size = ByteSize(dtype, shape).value_or(0);
  if (size < wire::kLeastViewBytes || size > kMostHeldBytes) return std::nullopt;
  const std::shared_ptr<SegmentPool> pool = Pool();
  if (pool == nullptr || !pool->MayHold()) return std::nullopt;
  const SegmentLease segment = pool->Take(connection_, size, wire::kMostOversize * size);
  if (segment == nullptr) return std::nullopt;
  absl::StatusOr<Tensor> tensor = segment->memory.View(0, dtype, shape, segment);
  return tensor.ok() ? std::optional(*std::move(tensor)) : std::nullopt;
}

}  // namespace quantd::client
