// The buffers that callers can name.

#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/engine/budget.h"
#include "server/engine/buffer.h"
#include "server/engine/limits.h"
#include "server/engine/periodic.h"
#include "server/engine/pinned_blocks.h"

namespace quantd::engine {

// Issues buffers within a budget, and frees those whose lease has run out. Thread-safe. It must
// outlive its buffers and the tensors over them.
class BufferTable {
 public:
  BufferTable(uint64_t capacity_bytes, std::chrono::duration<double> lease,
              int64_t max_buffers = Limits().max_buffers);

  // Lets scratch buffers be PinnedBlocks. Call it before any other method.
  void UsePinnedBlocks(Pinner pin) { blocks_.emplace(std::move(pin), PinnedBlocks::kBands); }

  // Aborted for an unknown id. Here and in Delete, that of another caller's buffer is unknown.
  absl::StatusOr<std::shared_ptr<Buffer>> Find(std::string_view id,
                                               const Tenant* tenant = nullptr) const;

  // Frees the id at once, and the memory when its last use ends. An unknown id is no error.
  void Delete(std::string_view id, const Tenant* tenant = nullptr);

  // Deletes the buffers that nothing has used since `time`. The table's own thread calls this.
  void DeleteIdleSince(Clock::time_point time);

  size_t count() const;
  // How many were deleted for being idle.
  int64_t expired() const { return expired_; }
  // Includes deleted buffers that are still in use, and room set aside for results.
  uint64_t used_bytes() const { return budget_.used(); }

  // Counts other memory as that of buffers. `what` goes before the size in a refusal.
  absl::StatusOr<Buffer::Charge> Reserve(std::string_view what, uint64_t bytes,
                                         const Tenant* tenant);

 private:
  friend class NewBuffers;

  absl::StatusOr<Budget::Reservation> ReserveCount(const Tenant& tenant) const;
  absl::StatusOr<std::string> Insert(std::shared_ptr<Buffer> buffer);

  const int64_t max_buffers_;
  Budget budget_;
  std::optional<PinnedBlocks> blocks_;
  std::atomic<int64_t> expired_ = 0;
  mutable std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Buffer>> buffers_;  // Guarded by mutex_.
  Periodic sweeper_;  // Last, so that it stops before the rest goes.
};

// The buffers that one call makes. They are deleted again unless the call gets as far as Keep, so
// that a reply that is never sent leaves nothing behind.
class NewBuffers {
 public:
  explicit NewBuffers(BufferTable& table, const Tenant* tenant = nullptr)
      : table_(table), tenant_(tenant) {}
  NewBuffers(const NewBuffers&) = delete;
  NewBuffers& operator=(const NewBuffers&) = delete;
  ~NewBuffers();

  // The id of a new, unwritten buffer.
  absl::StatusOr<std::string> AddScratch(uint64_t size_bytes);

  // Sets room aside for results that are yet to be computed.
  absl::Status ReserveResults(uint64_t bytes);
  // The id of a read-only buffer that holds `tensor`. It shares the memory of a large one, which
  // must own it.
  absl::StatusOr<std::string> AddResult(const Tensor& tensor);

  bool empty() const { return ids_.empty(); }
  void Keep() { ids_.clear(); }

 private:
  absl::StatusOr<std::string> Add(Buffer::Kind kind, Tensor memory, Buffer::Charge charge);

  BufferTable& table_;
  const Tenant* const tenant_;
  std::optional<Buffer::Charge> reserved_;
  std::vector<std::string> ids_;
};

}  // namespace quantd::engine
