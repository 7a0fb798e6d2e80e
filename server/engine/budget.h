#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

namespace quantd::engine {

// A number of bytes to share out. Thread-safe. It must outlive its reservations.
class Budget {
 public:
  // A share, which goes back when this is destroyed.
  class Reservation {
   public:
    Reservation(Reservation&& other) noexcept
        : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
    Reservation& operator=(Reservation&& other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Reservation() { budget_->used_ -= bytes_; }

    uint64_t bytes() const { return bytes_; }

    // Moves `bytes`, which this must hold, to a reservation of their own.
    Reservation Split(uint64_t bytes) {
      bytes_ -= bytes;
      return {budget_, bytes};
    }

   private:
    friend class Budget;
    Reservation(Budget* budget, uint64_t bytes) : budget_(budget), bytes_(bytes) {}

    Budget* budget_;
    uint64_t bytes_;
  };

  explicit Budget(uint64_t capacity) : capacity_(capacity) {}

  // Nothing if fewer than `bytes` are free, or if more than `limit` would then be in use.
  std::optional<Reservation> Reserve(uint64_t bytes, uint64_t limit = UINT64_MAX) {
    limit = std::min(limit, capacity_);
    uint64_t used = used_;
    while (used <= limit && bytes <= limit - used) {
      if (used_.compare_exchange_weak(used, used + bytes)) return Reservation(this, bytes);
    }
    return std::nullopt;
  }

  uint64_t capacity() const { return capacity_; }
  uint64_t used() const { return used_; }
  uint64_t free() const { return capacity_ - used_; }

 private:
  const uint64_t capacity_;
  std::atomic<uint64_t> used_ = 0;
};

}  // namespace quantd::engine
