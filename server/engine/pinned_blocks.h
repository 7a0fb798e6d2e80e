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

#include "formats/placement.h"

namespace quantd::engine {

// As Device::Pin.
using Pinner = std::function<std::shared_ptr<const void>(std::span<std::byte>)>;

// Memory that is pinned and kept, so that a device reaches it without a copy on the host, and
// nobody meets a page fault. Thread-safe. It must outlive the tensors that it gives.
class PinnedBlocks final : public Placement {
 public:
  struct Sizes {
    int64_t least_bytes;  // For which a block is given.
    int64_t block_bytes;
    int most_blocks;
  };

  // For the buffers in which clients send the bands of a matrix.
  static constexpr Sizes kBands = {2 << 20, 8 << 20, 16};
  // For the results of merged calls and of bands, until they have been copied into replies.
  static constexpr Sizes kResults = {64 << 10, 2 << 20, 16};

  PinnedBlocks(Pinner pin, Sizes sizes) : pin_(std::move(pin)), sizes_(sizes) {}

  // It may hold what another caller left there. Nothing if it is too large or too small for a
  // block, if all blocks are in use, or if memory cannot be pinned.
  std::optional<Tensor> Place(DType dtype, const Shape& shape) override;

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    std::shared_ptr<const void> pin;  // After the memory, so that it ends first.
  };

  std::unique_ptr<Block> TakeBlock();

  const Pinner pin_;
  const Sizes sizes_;
  std::mutex mutex_;  // Guards what follows.
  std::vector<std::unique_ptr<Block>> idle_;
  int left_to_make_ = sizes_.most_blocks;
};

}  // namespace quantd::engine
