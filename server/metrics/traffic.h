#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace quantd::metrics {

// An amount that is part of a total as long as this lives.
class Share {
 public:
  Share() = default;
  Share(std::atomic<int64_t>& total, int64_t amount)
      : total_(&total), amount_(amount), others_(total.fetch_add(amount)) {}
  Share(Share&& other) noexcept { *this = std::move(other); }
  Share& operator=(Share&& other) noexcept {
    std::swap(total_, other.total_);
    std::swap(amount_, other.amount_);
    std::swap(others_, other.others_);
    return *this;
  }
  ~Share() {
    if (total_ != nullptr) *total_ -= amount_;
  }

  // Whether it took the total past `limit`. One that is alone never does.
  bool Exceeds(int64_t limit) const { return others_ > 0 && others_ + amount_ > limit; }
  // What the total was before it.
  int64_t others() const { return others_; }
  int64_t amount() const { return amount_; }

 private:
  std::atomic<int64_t>* total_ = nullptr;
  int64_t amount_ = 0;
  int64_t others_ = 0;
};

// What callers hold of the daemon now. Limits are checked against these, and scrapes read them.
struct Traffic {
  std::atomic<int64_t> open_streams = 0;
  std::atomic<int64_t> health_watches = 0;
  std::atomic<int64_t> running_calls = 0;
  std::atomic<int64_t> request_bytes = 0;
  std::atomic<int64_t> unsent_bytes = 0;
  std::atomic<int64_t> segment_bytes = 0;
  std::atomic<int64_t> pinned_bytes = 0;     // Of those.
  std::atomic<int64_t> stalled_streams = 0;  // Since the start.
};

}  // namespace quantd::metrics
