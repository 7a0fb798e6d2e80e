#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <span>
#include <utility>

namespace quantd::fuzz {

// Reads a fuzzer's input as a series of decisions. Past the end every decision is the first option,
// so callers put the harmless one first.
class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  uint8_t Byte() { return next_ < bytes_.size() ? bytes_[next_++] : 0; }

  // One of [0, count).
  uint64_t Below(uint64_t count) {
    uint64_t value = 0;
    for (uint64_t rest = count - 1; rest != 0; rest >>= 8) value = value << 8 | Byte();
    return value % count;
  }

  bool OneIn(int count) { return std::cmp_equal(Below(count), count - 1); }

  template <typename T>
  T Of(std::initializer_list<T> options) {
    return options.begin()[Below(options.size())];
  }
  template <typename Range>
  auto& From(Range& options) {
    return *std::next(std::begin(options), Below(std::size(options)));
  }

  // A number near `usual`, or near an edge where sizes and offsets overflow.
  int64_t Near(int64_t usual) {
    const auto base = static_cast<uint64_t>(usual);
    switch (Below(6)) {
      case 0:
        return static_cast<int64_t>(base + Below(17) - 8);
      case 1:
        return static_cast<int64_t>(base << Below(4));
      case 2:
        return usual >> Below(4);
      case 3:
        return static_cast<int64_t>(Below(260)) - 2;
      case 4:
        return static_cast<int64_t>((uint64_t{1} << Below(64)) + Below(3) - 1);
      default:
        return Of<int64_t>({0, -1, std::numeric_limits<int64_t>::min()});
    }
  }

  // Overwrites a few of `bytes`, or a run of them, often with those of NaN, infinity or -1.
  void Scribble(std::span<std::byte> bytes) {
    if (bytes.empty()) return;
    const size_t at = Below(bytes.size());
    const size_t count = Of<size_t>({1, 2, 4, 8, bytes.size()});
    const uint8_t pattern[] = {SpecialByte(), SpecialByte(), SpecialByte(), SpecialByte()};
    for (size_t i = 0; i < count; ++i) bytes[(at + i) % bytes.size()] = std::byte{pattern[i % 4]};
  }

 private:
  uint8_t SpecialByte() { return OneIn(2) ? Byte() : Of<uint8_t>({0, 0x7C, 0x7F, 0x80, 0xFF}); }

  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
};

}  // namespace quantd::fuzz
