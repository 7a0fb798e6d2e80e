#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"

namespace quantd {

// The number of threads that ParallelFor spreads over: the CPUs that the process may run on, or its
// container's quota if that is less.
int HostThreadCount();

// Calls body(begin, end) on disjoint ranges that cover [0, count), and returns when all are done.
// `cost_per_item` is roughly the number of elements that one item touches: little work stays on
// the calling thread. Safe to call from several threads at once, and from within a body.
void ParallelFor(int64_t count, int64_t cost_per_item,
                 absl::FunctionRef<void(int64_t begin, int64_t end)> body);

// The lowest index of [0, count) that `matches`, searched in parallel. `matches` may be called for
// any index, and more than once.
template <typename Predicate>
std::optional<int64_t> FindFirst(int64_t count, int64_t cost_per_item, const Predicate& matches) {
  std::atomic<int64_t> first = count;
  ParallelFor(count, cost_per_item, [&](int64_t begin, int64_t end) {
    // Runs of a fixed length with no early exit are what the compiler vectorizes.
    constexpr int kRun = 64;
    for (; end - begin >= kRun; begin += kRun) {
      if (first.load(std::memory_order_relaxed) < begin) return;
      uint8_t any = 0;
      for (int i = 0; i < kRun; ++i) any |= static_cast<uint8_t>(matches(begin + i));
      if (any != 0) break;
    }
    while (begin < end && !matches(begin)) ++begin;
    int64_t seen = first;
    while (begin < std::min(end, seen) && !first.compare_exchange_weak(seen, begin)) {
    }
  });
  return first < count ? std::optional<int64_t>(first) : std::nullopt;
}

}  // namespace quantd
