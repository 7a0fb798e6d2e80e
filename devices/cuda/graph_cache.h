// The CUDA graphs of calls that keep coming back.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/cuda/weight.h"
#include "ops/chain_call.h"

namespace quantd::cuda {

// What is known of one kind of call.
struct Replay {
  explicit Replay(int ordinal) : ordinal(ordinal) {}
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  int ordinal;  // Of its GPU.
  int plain_runs = 0;
  bool capturable = true;
  cudaGraphExec_t graph = nullptr;
  const Kernel* kernel = nullptr;
};

// Which of a call's tensors its kernels use in the caller's pinned memory. x and the mask are null
// if they are staged.
struct DirectEnds {
  const std::byte* x = nullptr;
  const std::byte* mask = nullptr;
  bool has_y = false;

  bool operator==(const DirectEnds&) const = default;
};

// Thread-safe. It keeps a bounded number of entries, and drops the least recently used.
class GraphCache {
 public:
  explicit GraphCache(int ordinal) : ordinal_(ordinal) {}

  // The entry for calls of `m` rows that `runner` makes with these weights and parameters.
  std::shared_ptr<Replay> Find(const void* runner, std::span<const PackedWeight* const> weights,
                               int64_t m, const ChainParams& params, DirectEnds ends = {});
  // Must come before the weight's address can be that of another.
  void Forget(const PackedWeight* weight);

 private:
  struct Entry {
    std::shared_ptr<Replay> replay;
    const void* runner;
    std::vector<const PackedWeight*> weights;
    int64_t m;
    ChainParams params;
    DirectEnds ends;
    uint64_t last_use = 0;
  };

  int ordinal_;
  std::mutex mutex_;
  std::unordered_multimap<size_t, Entry> entries_;  // By a hash of their weights, rows and ends.
  uint64_t uses_ = 0;
};

}  // namespace quantd::cuda
