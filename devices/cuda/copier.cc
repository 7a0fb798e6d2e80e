#include "devices/cuda/copier.h"

#include <algorithm>
#include <utility>

#include "devices/cuda/pinning.h"
#include "formats/host_device.h"
#include "formats/parallel.h"
#include "formats/placement.h"

namespace quantd::cuda {
namespace {

constexpr size_t kChunkBytes = size_t{4} << 20;

// Runs one step after another until one fails.
template <typename... Steps>
cudaError_t InTurn(const Steps&... steps) {
  cudaError_t error = cudaSuccess;
  static_cast<void>((... && ((error = steps()) == cudaSuccess)));
  return error;
}

}  // namespace

void TouchPages(std::span<std::byte> result) {
  constexpr int64_t kPageBytes = 4096;
  constexpr int64_t kHugePageBytes = int64_t{2} << 20;
  if (result.size() <= kChunkBytes || IsPinned(result)) return;
  ParallelFor(CeilDiv(std::ssize(result), kHugePageBytes), kHugePageBytes,
              [&](int64_t begin, int64_t end) {
                const int64_t last = std::min(end * kHugePageBytes, std::ssize(result));
                for (int64_t i = begin * kHugePageBytes; i < last; i += kPageBytes) result[i] = {};
              });
}

Copier::~Copier() {
  for (const Ring* ring : {&in_, &out_}) {
    if (ring->aside == nullptr) continue;
    cudaStreamSynchronize(ring->aside);
    cudaStreamDestroy(ring->aside);
    for (const Chunk& chunk : ring->chunks) {
      if (chunk.moved != nullptr) cudaEventDestroy(chunk.moved);
    }
  }
  if (produced_ != nullptr) cudaEventDestroy(produced_);
  if (arrived_ != nullptr) cudaEventDestroy(arrived_);
  if (pinned_ != nullptr) cudaFreeHost(pinned_);
}

cudaError_t Copier::Open() {
  cudaMallocHost(&pinned_, 2 * in_.chunks.size() * kChunkBytes);
  if (pinned_ == nullptr) return cudaGetLastError();
  cudaEventCreateWithFlags(&produced_, cudaEventDisableTiming);
  cudaEventCreateWithFlags(&arrived_, cudaEventDisableTiming);
  auto* next = static_cast<std::byte*>(pinned_);
  for (Ring* ring : {&in_, &out_}) {
    if (cudaStreamCreateWithFlags(&ring->aside, cudaStreamNonBlocking) != cudaSuccess) break;
    for (Chunk& chunk : ring->chunks) {
      chunk.pinned = std::exchange(next, next + kChunkBytes);
      cudaEventCreateWithFlags(&chunk.moved, cudaEventDisableTiming);
    }
  }
  return cudaGetLastError();
}

cudaError_t Copier::Vacate(Chunk& chunk) {
  const std::span<std::byte> to = std::exchange(chunk.destination, {});
  const cudaError_t error = cudaEventSynchronize(chunk.moved);
  if (error == cudaSuccess) CopyBytes(to.data(), {chunk.pinned, to.size()});
  return error;
}

cudaError_t Copier::In(void* to, std::span<const std::byte> from, Order order) {
  cudaStream_t stream = order == Order::kAside ? in_.aside : stream_;
  if (IsPinned(from)) {
    const cudaError_t error =
        cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream);
    if (error != cudaSuccess || stream == stream_) return error;
    return InTurn([&] { return cudaEventRecord(arrived_, stream); },
                  [&] { return cudaStreamWaitEvent(stream_, arrived_); });
  }
  cudaError_t error = cudaSuccess;
  for (size_t offset = 0; offset < from.size() && error == cudaSuccess; offset += kChunkBytes) {
    const size_t size = std::min(kChunkBytes, from.size() - offset);
    Chunk& chunk = in_.Next();
    error =
        InTurn([&] { return Vacate(chunk); },
               [&] {
                 CopyBytes(chunk.pinned, from.subspan(offset, size));
                 return cudaMemcpyAsync(static_cast<std::byte*>(to) + offset, chunk.pinned, size,
                                        cudaMemcpyHostToDevice, stream);
               },
               [&] { return cudaEventRecord(chunk.moved, stream); },
               [&] {
                 return stream == stream_ ? cudaSuccess : cudaStreamWaitEvent(stream_, chunk.moved);
               });
  }
  return error;
}

cudaError_t Copier::Out(std::span<std::byte> to, const void* from, Order order) {
  cudaStream_t stream = order == Order::kAside ? out_.aside : stream_;
  cudaError_t error = cudaSuccess;
  if (stream != stream_) {
    error = InTurn([&] { return cudaEventRecord(produced_, stream_); },
                   [&] { return cudaStreamWaitEvent(stream, produced_); });
  }
  if (error == cudaSuccess && IsPinned(to)) {
    awaits_direct_out_ |= stream != stream_;
    return cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream);
  }
  for (size_t offset = 0; offset < to.size() && error == cudaSuccess; offset += kChunkBytes) {
    const size_t size = std::min(kChunkBytes, to.size() - offset);
    Chunk& chunk = out_.Next();
    error =
        InTurn([&] { return Vacate(chunk); },
               [&] {
                 return cudaMemcpyAsync(chunk.pinned, static_cast<const std::byte*>(from) + offset,
                                        size, cudaMemcpyDeviceToHost, stream);
               },
               [&] { return cudaEventRecord(chunk.moved, stream); });
    if (error == cudaSuccess) chunk.destination = to.subspan(offset, size);
  }
  return error;
}

cudaError_t Copier::Flush() {
  cudaError_t error =
      std::exchange(awaits_direct_out_, false) ? cudaStreamSynchronize(out_.aside) : cudaSuccess;
  for (size_t i = 0; i < out_.chunks.size(); ++i) {  // The oldest first.
    Chunk& chunk = out_.Next();
    if (chunk.destination.empty()) continue;
    if (const cudaError_t failure = Vacate(chunk); failure != cudaSuccess) error = failure;
  }
  return error;
}

void Copier::Abandon() {
  for (Chunk& chunk : out_.chunks) chunk.destination = {};
}

}  // namespace quantd::cuda
