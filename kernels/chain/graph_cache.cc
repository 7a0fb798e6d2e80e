#include "kernels/chain/graph_cache.h"

#include <algorithm>
#include <utility>

namespace quantd::cuda {

Replay::~Replay() {
  if (graph != nullptr) cudaGraphExecDestroy(graph);
}

std::shared_ptr<Replay> GraphCache::Find(std::span<const GpuWeight* const> weights,
                                         std::string signature) {
  constexpr size_t kMostEntries = 1024;
  signature.append(reinterpret_cast<const char*>(weights.data()), weights.size_bytes());
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[std::move(signature)];
  entry.last_use = ++uses_;
  if (entry.replay != nullptr) return entry.replay;
  entry.replay = std::make_shared<Replay>();
  entry.weights.assign(weights.begin(), weights.end());
  if (entries_.size() > kMostEntries) {
    entries_.erase(std::ranges::min_element(
        entries_, {}, [](const auto& other) { return other.second.last_use; }));
  }
  return entry.replay;
}

void GraphCache::Forget(const GpuWeight* weight) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [weight](const auto& entry) {
    return std::ranges::count(entry.second.weights, weight) > 0;
  });
}

}  // namespace quantd::cuda
