// The daemon's side of the segments that wire/segments.h describes.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/engine/buffer_table.h"
#include "server/metrics/traffic.h"
#include "wire/segments.h"

namespace quantd::rpc {

// Its caller can change any byte at any time. Tensors over it keep it alive.
struct Segment {
  engine::Buffer::Charge charge;
  engine::Budget::Reservation bytes;
  std::optional<engine::Budget::Reservation> owners_bytes;
  metrics::Share counted;
  metrics::Share counted_as_pinned;
  uint64_t number = 0;
  wire::SharedMemory memory;
  std::shared_ptr<const void> pin;  // After the memory, so that it ends first.
};

class SegmentTable;

// The segments of one connection. Thread-safe.
class SegmentPool {
 public:
  // For SegmentTable::Open only.
  SegmentPool(SegmentTable& table, const engine::Tenant* tenant);
  SegmentPool(const SegmentPool&) = delete;
  SegmentPool& operator=(const SegmentPool&) = delete;
  ~SegmentPool();

  // The size of the segment that is issued for so many bytes. There are few, so that they recur.
  static int64_t SizeFor(int64_t bytes);

  const std::string& id() const { return id_; }
  bool BelongsTo(const engine::Tenant* tenant) const {
    return owner_ == (tenant == nullptr ? nullptr : tenant->usage);
  }
  engine::Clock::time_point last_use() const { return last_use_; }
  void Renew() { last_use_ = engine::Clock::now(); }

  // A new one of at least `bytes`, within the limits of the daemon and of `tenant`, its owner.
  absl::StatusOr<std::shared_ptr<const Segment>> Issue(int64_t bytes, const engine::Tenant* tenant);
  // Aborted for an unknown number.
  absl::StatusOr<std::shared_ptr<const Segment>> Find(uint64_t number) const;
  // Its memfd, which can be had once.
  absl::StatusOr<UniqueFd> TakeFile(uint64_t number);
  // Calls that hold it finish normally. An unknown number is no error.
  void Release(uint64_t number);

 private:
  SegmentTable& table_;
  const engine::TenantUsage* const owner_;
  const std::string id_;
  std::atomic<engine::Clock::time_point> last_use_ = engine::Clock::now();

  mutable std::mutex mutex_;  // Guards what follows.
  uint64_t last_number_ = 0;
  absl::flat_hash_map<uint64_t, std::shared_ptr<const Segment>> segments_;
  absl::flat_hash_map<uint64_t, UniqueFd> unfetched_;
};

// The pools that calls can name, and their budget. Thread-safe. It must outlive their segments.
class SegmentTable {
 public:
  // Segments also count as the bytes of `buffers`.
  SegmentTable(engine::BufferTable& buffers, const engine::Limits& limits,
               metrics::Traffic& traffic, engine::Pinner pin);

  // It can be found for as long as the result lives.
  absl::StatusOr<std::shared_ptr<SegmentPool>> Open(const engine::Tenant* tenant);
  // Renews it. Aborted for one that is unknown or another tenant's.
  absl::StatusOr<std::shared_ptr<SegmentPool>> Find(std::string_view id,
                                                    const engine::Tenant* tenant) const;

 private:
  friend class SegmentPool;

  // One without memory, that counts against every limit.
  absl::StatusOr<std::shared_ptr<Segment>> Reserve(int64_t size, const engine::Tenant* tenant);

  engine::BufferTable& buffers_;
  metrics::Traffic& traffic_;
  const engine::Pinner pin_;
  engine::Budget budget_;
  mutable std::mutex mutex_;
  absl::flat_hash_map<std::string, std::weak_ptr<SegmentPool>> pools_;  // Guarded by mutex_.
};

}  // namespace quantd::rpc
