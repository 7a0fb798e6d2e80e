#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>

namespace quantd::engine {

// The bytes from `begin` up to `end`.
struct Range {
  uint64_t begin = 0;
  uint64_t end = 0;

  bool Overlaps(const Range& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

// A set of bytes, kept as the fewest ranges that cover it.
class RangeSet {
 public:
  void Add(Range range) {
    if (range.begin == range.end) return;
    auto next = begins_.lower_bound(range.begin);
    for (; next != begins_.end() && next->second <= range.end; next = begins_.erase(next)) {
      range = {std::min(range.begin, next->second), std::max(range.end, next->first)};
    }
    begins_.emplace_hint(next, range.end, range.begin);
  }

  // True if Add would merge `range` with one that is there.
  bool Touches(Range range) const {
    const auto next = begins_.lower_bound(range.begin);
    return next != begins_.end() && next->second <= range.end;
  }

  // The first byte from `offset` on that is not in the set.
  uint64_t FirstMissing(uint64_t offset) const {
    const auto next = begins_.upper_bound(offset);
    return next != begins_.end() && next->second <= offset ? next->first : offset;
  }

  size_t range_count() const { return begins_.size(); }

 private:
  std::map<uint64_t, uint64_t> begins_;  // Of each range, by its end.
};

}  // namespace quantd::engine
