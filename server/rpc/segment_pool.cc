#include "server/rpc/segment_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "formats/byte_text.h"
#include "formats/status.h"
#include "server/engine/random_id.h"

namespace quantd::rpc {
namespace {

constexpr int64_t kLeastSegmentBytes = 1 << 20;
// Up to this, sizes are powers of two. Beyond it there are four to each doubling.
constexpr int64_t kMostCoarseBytes = 64 << 20;
// Each of these holds a file descriptor.
constexpr size_t kMostUnfetched = 32;

absl::Status UnknownSegment(std::string_view what) {
  return absl::AbortedError(absl::StrCat(
      "id names ", what,
      ", which this daemon does not have: it was released, its connection ended, its lease ran "
      "out, or it is another caller's; open a new pool, and start the operation again"));
}

}  // namespace

SegmentPool::SegmentPool(SegmentTable& table, const engine::Tenant* tenant)
    : table_(table), owner_(tenant == nullptr ? nullptr : tenant->usage), id_(engine::RandomId()) {}

SegmentPool::~SegmentPool() {
  const std::scoped_lock lock(table_.mutex_);
  table_.pools_.erase(id_);
}

int64_t SegmentPool::SizeFor(int64_t bytes) {
  const auto wanted = static_cast<uint64_t>(std::max(bytes, kLeastSegmentBytes));
  return static_cast<int64_t>(bytes <= kMostCoarseBytes
                                  ? std::bit_ceil(wanted)
                                  : RoundUp(wanted, std::bit_floor(wanted) / 4));
}

absl::StatusOr<std::shared_ptr<const Segment>> SegmentPool::Issue(int64_t bytes,
                                                                  const engine::Tenant* tenant) {
  if (const std::scoped_lock lock(mutex_); unfetched_.size() >= kMostUnfetched) {
    return absl::ResourceExhaustedError(
        absl::StrCat(kMostUnfetched, " segments wait to be fetched; fetch or release them"));
  }
  const int64_t size = SizeFor(bytes);
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Segment> segment, table_.Reserve(size, tenant));
  ABSL_ASSIGN_OR_RETURN(UniqueFd file, wire::MakeSealedMemory(size));
  ABSL_ASSIGN_OR_RETURN(segment->memory, wire::SharedMemory::Map(file));
  segment->pin = table_.pin_(segment->memory.bytes());
  segment->counted = {table_.traffic_.segment_bytes, size};
  if (segment->pin != nullptr) segment->counted_as_pinned = {table_.traffic_.pinned_bytes, size};
  const std::scoped_lock lock(mutex_);
  segment->number = ++last_number_;
  segments_[segment->number] = segment;
  unfetched_[segment->number] = std::move(file);
  return segment;
}

absl::StatusOr<std::shared_ptr<const Segment>> SegmentPool::Find(uint64_t number) const {
  const std::scoped_lock lock(mutex_);
  const auto found = segments_.find(number);
  if (found == segments_.end()) return UnknownSegment(absl::StrCat("the segment ", number));
  return found->second;
}

absl::StatusOr<UniqueFd> SegmentPool::TakeFile(uint64_t number) {
  const std::scoped_lock lock(mutex_);
  auto entry = unfetched_.extract(number);
  if (!entry.empty()) return std::move(entry.mapped());
  return InvalidArgument("the segment ", number,
                         " is not one that waits to be fetched; use the number from a reply, once");
}

// Memory is freed after the lock is released, since that takes a while.
void SegmentPool::Release(uint64_t number) {
  decltype(segments_)::node_type segment;
  decltype(unfetched_)::node_type file;
  const std::scoped_lock lock(mutex_);
  segment = segments_.extract(number);
  file = unfetched_.extract(number);
}

SegmentTable::SegmentTable(engine::BufferTable& buffers, const engine::Limits& limits,
                           metrics::Traffic& traffic, engine::Pinner pin)
    : buffers_(buffers),
      traffic_(traffic),
      pin_(std::move(pin)),
      budget_(std::min(limits.max_segment_bytes, limits.max_buffer_bytes / 2)) {}

absl::StatusOr<std::shared_ptr<SegmentPool>> SegmentTable::Open(const engine::Tenant* tenant) {
  if (budget_.capacity() < kLeastSegmentBytes) {
    return absl::UnimplementedError(
        "the daemon issues no segments; use buffers, or raise its --max-segment-bytes");
  }
  auto pool = std::make_shared<SegmentPool>(*this, tenant);
  const std::scoped_lock lock(mutex_);
  pools_[pool->id()] = pool;
  return pool;
}

absl::StatusOr<std::shared_ptr<SegmentPool>> SegmentTable::Find(
    std::string_view id, const engine::Tenant* tenant) const {
  std::shared_ptr<SegmentPool> pool;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = pools_.find(id); found != pools_.end()) pool = found->second.lock();
  }
  if (pool == nullptr || !pool->BelongsTo(tenant)) return UnknownSegment("a pool of segments");
  pool->Renew();
  return pool;
}

absl::StatusOr<std::shared_ptr<Segment>> SegmentTable::Reserve(int64_t size,
                                                               const engine::Tenant* tenant) {
  std::optional<engine::Budget::Reservation> owners_bytes;
  if (tenant != nullptr) {
    engine::Budget& own = tenant->usage->segment_bytes;
    const int64_t most = engine::FairShare(own.used(), budget_.free());
    owners_bytes = own.Reserve(size, most);
    if (!owners_bytes) {
      return tenant->OverShare(absl::StrCat("may have ", ByteText(most), " in segments"),
                               "use buffers", "--max-segment-bytes");
    }
  }
  std::optional<engine::Budget::Reservation> bytes = budget_.Reserve(size);
  if (!bytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a segment needs ", ByteText(size), ", but ", ByteText(budget_.free()),
                     " of the ", ByteText(budget_.capacity()),
                     " for them is free; use buffers, or raise the daemon's --max-segment-bytes"));
  }
  ABSL_ASSIGN_OR_RETURN(engine::Buffer::Charge charge,
                        buffers_.Reserve("a segment needs", size, tenant));
  return std::make_shared<Segment>(std::move(charge), *std::move(bytes), std::move(owners_bytes));
}

}  // namespace quantd::rpc
