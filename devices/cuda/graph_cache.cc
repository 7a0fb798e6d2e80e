#include "devices/cuda/graph_cache.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "absl/types/span.h"

namespace quantd::cuda {

Replay::~Replay() {
  if (graph == nullptr) return;
  cudaSetDevice(ordinal);
  cudaGraphExecDestroy(graph);
}

std::shared_ptr<Replay> GraphCache::Find(const void* runner,
                                         std::span<const PackedWeight* const> weights, int64_t m,
                                         const ChainParams& params, DirectEnds ends) {
  constexpr size_t kMostEntries = 1024;
  const size_t hash = absl::HashOf(absl::MakeConstSpan(weights), m, ends.x, ends.mask);
  const std::scoped_lock lock(mutex_);
  for (auto [at, end] = entries_.equal_range(hash); at != end; ++at) {
    Entry& entry = at->second;
    if (entry.runner == runner && entry.m == m && std::ranges::equal(entry.weights, weights) &&
        entry.params == params && entry.ends == ends) {
      entry.last_use = ++uses_;
      return entry.replay;
    }
  }
  auto replay = std::make_shared<Replay>(ordinal_);
  entries_.emplace(
      hash, Entry{replay, runner, {weights.begin(), weights.end()}, m, params, ends, ++uses_});
  if (entries_.size() > kMostEntries) {
    entries_.erase(std::ranges::min_element(
        entries_, {}, [](const auto& other) { return other.second.last_use; }));
  }
  return replay;
}

void GraphCache::Forget(const PackedWeight* weight) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [weight](const auto& entry) {
    return std::ranges::count(entry.second.weights, weight) > 0;
  });
}

}  // namespace quantd::cuda
