#include "server/engine/pinned_blocks.h"

#include <sys/mman.h>

namespace quantd::engine {

std::unique_ptr<PinnedBlocks::Block> PinnedBlocks::TakeBlock() {
  std::unique_lock lock(mutex_);
  if (!idle_.empty()) {
    std::unique_ptr<Block> block = std::move(idle_.back());
    idle_.pop_back();
    return block;
  }
  if (left_to_make_ <= 0) return nullptr;
  --left_to_make_;
  lock.unlock();
  // Whole pages of its own, since pages are what is pinned.
  const auto size = static_cast<size_t>(sizes_.block_bytes);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  auto block = std::make_unique<Block>();
  block->memory.reset(static_cast<std::byte*>(start), [size](void* own) { munmap(own, size); });
  block->pin = pin_({block->memory.get(), size});
  if (block->pin != nullptr) return block;
  lock.lock();
  left_to_make_ = 0;
  return nullptr;
}

std::optional<Tensor> PinnedBlocks::Place(DType dtype, const Shape& shape) {
  const int64_t size_bytes = ByteSize(dtype, shape).value_or(0);
  if (size_bytes < sizes_.least_bytes || size_bytes > sizes_.block_bytes) return std::nullopt;
  std::unique_ptr<Block> block = TakeBlock();
  if (block == nullptr) return std::nullopt;
  const std::span<const std::byte> bytes(block->memory.get(), size_bytes);
  const std::shared_ptr<Block> owner(block.release(), [this](Block* ended) {
    const std::scoped_lock lock(mutex_);
    idle_.emplace_back(ended);
  });
  return *Tensor::Wrap(dtype, shape, bytes, owner);
}

}  // namespace quantd::engine
