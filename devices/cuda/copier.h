// Copies between host memory and a GPU. Memory that is pinned (pinning.h) takes one transfer. Any
// other goes through two rings of pinned chunks: the host's threads fill or empty one chunk while
// the copy engines move the others.

#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace quantd::cuda {

// How a copy relates to the other work of its stream. Later work always waits for a copy in, and a
// copy out always waits for earlier work.
enum class Order : uint8_t {
  kInTurn,
  // Otherwise it runs beside that work, which must leave the device memory alone, and allocated.
  kAside,
};

// Makes the pages of a result exist, and may overwrite it. A chunk spans too few huge pages to
// share out that work.
void TouchPages(std::span<std::byte> result);

// Used by one thread at a time.
class Copier {
 public:
  explicit Copier(cudaStream_t stream) : stream_(stream) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  cudaError_t Open();

  // `from` may change as soon as this returns, unless it is pinned: then the stream reads it.
  cudaError_t In(void* to, std::span<const std::byte> from, Order order);
  // `to` is written during this call, later calls of Out, or Flush. If it is pinned and the order
  // is kInTurn, the stream writes it.
  cudaError_t Out(std::span<std::byte> to, const void* from, Order order);
  cudaError_t Flush();
  // Forgets the copies out that are under way, whose destinations may be gone.
  void Abandon();

 private:
  struct Chunk {
    std::byte* pinned = nullptr;
    cudaEvent_t moved = nullptr;
    std::span<std::byte> destination;  // Of a copy out that has yet to leave the chunk.
  };

  struct Ring {
    std::array<Chunk, 8> chunks;
    size_t next = 0;
    cudaStream_t aside = nullptr;

    Chunk& Next() { return chunks[next++ % chunks.size()]; }
  };

  // Waits until the chunk can be used again.
  static cudaError_t Vacate(Chunk& chunk);

  cudaStream_t stream_;
  void* pinned_ = nullptr;
  cudaEvent_t produced_ = nullptr;
  cudaEvent_t arrived_ = nullptr;
  bool awaits_direct_out_ = false;  // On out_.aside.
  Ring in_;
  Ring out_;
};

}  // namespace quantd::cuda
