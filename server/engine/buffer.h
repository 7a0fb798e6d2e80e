#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/tensor.h"
#include "server/engine/budget.h"
#include "server/engine/call.h"
#include "server/engine/range_set.h"

namespace quantd::engine {

// Scratch memory that knows which of its bytes were written and which are in use. Thread-safe.
// Offsets come from callers and may be anything; a failure's message starts with "offset" or "id".
class Buffer : public std::enable_shared_from_this<Buffer> {
 public:
  enum class Kind : uint8_t {
    kScratch,  // Unwritten at first. It must own its memory alone.
    kResult,   // Written and read-only, since it may share its memory with a weight.
  };

  // What it counts against until its memory is freed. The last three are for a tenant's buffer.
  struct Charge {
    Budget::Reservation bytes;
    const TenantUsage* owner = nullptr;
    std::optional<Budget::Reservation> owners_bytes;
    std::optional<Budget::Reservation> owners_count;
  };

  // For std::make_shared only.
  Buffer(Kind kind, Tensor memory, Charge charge);

  // Writes to different ranges proceed in parallel.
  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes);
  // The same for bytes that `fill` brings.
  absl::Status Write(uint64_t offset, uint64_t size_bytes,
                     absl::FunctionRef<void(std::span<std::byte>)> fill);

  // A tensor over written bytes, without a copy. As long as it or a copy of it lives, the range
  // cannot be written and the buffer is not idle.
  absl::StatusOr<Tensor> View(uint64_t offset, DType dtype, const Shape& shape);

  // True if nothing has used the buffer since `time`.
  bool IdleSince(Clock::time_point time) const;

  uint64_t size() const { return memory_.bytes().size(); }
  // Callers who are no tenants have their buffers in common.
  bool BelongsTo(const Tenant* tenant) const {
    return charge_.owner == (tenant == nullptr ? nullptr : tenant->usage);
  }

 private:
  struct Use {
    Range range;
    bool writes;
  };
  class Hold;

  // Checks the bounds, renews the lease, and waits until no write to the range is under way.
  absl::StatusOr<Range> Claim(uint64_t offset, uint64_t size, std::unique_lock<std::mutex>& lock);

  const Kind kind_;
  const Charge charge_;
  Tensor memory_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable use_ended_;
  RangeSet written_;
  std::list<Use> uses_;
  Clock::time_point last_use_ = Clock::now();
};

}  // namespace quantd::engine
