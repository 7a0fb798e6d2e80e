// One GPU's stream and memory, as the operations of the CUDA device use them.

#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "devices/cuda/copier.h"
#include "devices/device.h"
#include "formats/quantized.h"
#include "kernels/cuda/common/status.h"

namespace quantd::cuda {

class Context;

struct DeviceFree {
  Context* context = nullptr;  // Null for a part of a kept block.
  int64_t size_bytes = 0;
  void operator()(std::byte* memory) const;
};
// Device memory, aligned to 256 bytes. It is freed in the order of the context's stream, so it may
// be dropped as soon as the last work that uses it is enqueued.
using DeviceMemory = std::unique_ptr<std::byte, DeviceFree>;

// Device memory that is freed together.
class Arena {
 public:
  // Takes over an allocation and returns its address, or passes on why there is none.
  template <typename T = void>
  absl::StatusOr<T*> Keep(absl::StatusOr<DeviceMemory> memory) {
    if (!memory.ok()) return memory.status();
    return static_cast<T*>(static_cast<void*>(blocks_.emplace_back(*std::move(memory)).get()));
  }

 private:
  std::vector<DeviceMemory> blocks_;
};

// A Quantized whose tensors are in device memory.
struct DeviceMatrix {
  QuantizedView view;
  Arena memory;
};

enum class Stage : uint8_t { kCopyIn, kKernel, kCopyOut };

// How long the memory that an operation allocates may live.
enum class Lifetime : uint8_t { kAny, kOperation };

// Used by one thread at a time, except that DeviceMemory may be dropped on any.
class Context {
 public:
  // Without a memory pool, memory beyond the kept blocks comes from the driver each time, and
  // freeing it waits for the GPU.
  static absl::StatusOr<std::unique_ptr<Context>> Create(int ordinal, bool with_pool);
  // Another stream over the same pool of memory. The GPU prefers the work of the first.
  absl::StatusOr<std::unique_ptr<Context>> NewStream() const;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  int ordinal() const { return pool_->ordinal; }
  cudaStream_t stream() const { return capturing_ != nullptr ? capturing_ : stream_; }
  // Of all streams, without kept blocks.
  int64_t used_bytes() const { return pool_->used_bytes; }

  // Null on a GPU that has none.
  cudaMemPool_t pool() const { return pool_->handle; }
  // Gives the driver back what the pool holds in reserve.
  void ReleaseSpareMemory() const;

  // Takes the block that Lifetime::kOperation is served from while it has room, and the pinned
  // memory that large copies go through.
  static constexpr int64_t kKeptBytes = int64_t{128} << 20;
  absl::Status KeepBlocks();

  // Makes this GPU the calling thread's, and starts timing an operation at Stage::kCopyIn.
  absl::Status Begin(Lifetime lifetime = Lifetime::kAny);
  // The same for an operation that keeps its own time, and calls neither Enter nor Finish.
  absl::Status BeginUntimed(Lifetime lifetime);
  // Whether the operation has taken memory that is not kept. Such work cannot be captured.
  bool used_pool() const { return used_pool_; }
  // The graph of what `enqueue` puts on stream(), none of which runs; null if anything fails.
  cudaGraphExec_t Capture(absl::FunctionRef<absl::Status()> enqueue);
  // Counts the work enqueued from here on towards `stage`. Stages may recur.
  void Enter(Stage stage);
  // Waits, and adds the time of each stage since Begin to `trace`.
  absl::Status Finish(Trace& trace);

  // The contents are undefined.
  absl::StatusOr<DeviceMemory> Allocate(int64_t size_bytes);
  absl::StatusOr<DeviceMemory> AllocateZeros(int64_t size_bytes);
  // The host bytes may change as soon as these return. Pinned ones are in use until Wait or Finish,
  // which an operation that fails must call too.
  absl::StatusOr<DeviceMemory> Upload(std::span<const std::byte> bytes);
  absl::StatusOr<DeviceMatrix> Upload(const Quantized& matrix);
  absl::Status CopyIn(void* to, std::span<const std::byte> from, Order order = Order::kInTurn);
  // `to` is filled by the time that Wait or Finish succeeds.
  absl::Status CopyOut(std::span<std::byte> to, const void* from, Order order = Order::kInTurn);
  // Waits for the copies out that were made with Order::kAside.
  absl::Status AwaitCopiesAside();
  // Waits for the stream and for all copies.
  absl::Status Wait();
  // CopyOut and Wait.
  absl::StatusOr<Tensor> Download(const void* source, DType dtype, Shape shape);

 private:
  friend struct DeviceFree;
  struct Mark {
    cudaEvent_t event;
    Stage stage;
  };

  struct Pool {
    ~Pool();
    void LimitSpareMemory() const;

    int ordinal = 0;
    cudaMemPool_t handle = nullptr;  // Null on a GPU that has no pools.
    std::atomic<int64_t> used_bytes = 0;
  };

  static absl::StatusOr<std::unique_ptr<Context>> Create(std::shared_ptr<Pool> pool, bool urgent);
  explicit Context(std::shared_ptr<Pool> pool) : pool_(std::move(pool)) {}

  std::shared_ptr<Pool> pool_;
  cudaStream_t stream_ = nullptr;
  cudaStream_t capturing_ = nullptr;  // Not stream_, on which other threads free weights.
  bool used_pool_ = false;
  std::unique_ptr<Copier> copier_;
  std::byte* kept_ = nullptr;
  int64_t kept_free_bytes_ = 0;
  std::vector<Mark> marks_;  // Reused; the first mark_count_ belong to the current operation.
  size_t mark_count_ = 0;
};

}  // namespace quantd::cuda
