// The CUDA graphs of calls that keep coming back.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "kernels/cuda/gpu_weight.h"

namespace quantd::cuda {

// What is known of one kind of call.
struct Replay {
  Replay() = default;
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  int plain_runs = 0;
  bool capturable = true;
  cudaGraphExec_t graph = nullptr;
  const Kernel* kernel = nullptr;
};

// Thread-safe. It keeps a bounded number of entries, and drops the least recently used.
class GraphCache {
 public:
  // The entry for calls whose launches depend on nothing but `weights` and `signature`.
  std::shared_ptr<Replay> Find(std::span<const GpuWeight* const> weights, std::string signature);
  // Must come before the weight's address can be that of another.
  void Forget(const GpuWeight* weight);

 private:
  struct Entry {
    std::shared_ptr<Replay> replay;
    std::vector<const GpuWeight*> weights;
    uint64_t last_use = 0;
  };

  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace quantd::cuda
