#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "formats/tensor.h"

namespace quantd::engine {

// As Device::Pin.
using Pinner = std::function<std::shared_ptr<const void>(std::span<std::byte>)>;

// Memory for the buffers in which clients send the bands of a matrix. It is pinned and kept, so
// that a band is copied once on the host, and meets no page fault. Thread-safe. It must outlive the
// tensors that it gives.
class PinnedBlocks {
 public:
  static constexpr int64_t kBlockBytes = 8 << 20;
  static constexpr int kMostBlocks = 16;

  explicit PinnedBlocks(Pinner pin) : pin_(std::move(pin)) {}

  // So many bytes, which may hold what another caller left there. Nothing if they are too many or
  // too few for a block, if all blocks are in use, or if memory cannot be pinned.
  std::optional<Tensor> Take(int64_t size_bytes);

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    std::shared_ptr<const void> pin;  // After the memory, so that it ends first.
  };

  std::unique_ptr<Block> TakeBlock();

  const Pinner pin_;
  std::mutex mutex_;  // Guards what follows.
  std::vector<std::unique_ptr<Block>> idle_;
  int left_to_make_ = kMostBlocks;
};

}  // namespace quantd::engine
