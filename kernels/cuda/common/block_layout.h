// Several arrays in one block of device memory.

#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "formats/host_device.h"

namespace quantd::cuda {

// Of a block, and of each array in it.
inline constexpr int64_t kBlockAlignment = 256;

// Where an array lies in its block, unless it is absent.
class Part {
 public:
  Part() = default;
  explicit Part(int64_t offset) : offset_(offset) {}

  explicit operator bool() const { return offset_ >= 0; }
  // Null if it is absent.
  template <typename T = void>
  T* In(void* block) const {
    return *this ? reinterpret_cast<T*>(static_cast<std::byte*>(block) + offset_) : nullptr;
  }

 private:
  int64_t offset_ = -1;
};

class BlockLayout {
 public:
  // Appends an array. One of no bytes is absent.
  Part Add(int64_t bytes) {
    if (bytes == 0) return {};
    return Part(std::exchange(size_bytes_, size_bytes_ + RoundUp(bytes, kBlockAlignment)));
  }

  int64_t size_bytes() const { return size_bytes_; }

 private:
  int64_t size_bytes_ = 0;
};

}  // namespace quantd::cuda
