// The best rows so far, on the host.

#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "ops/chain_call.h"
#include "ops/rank_key.h"

namespace quantd {

// Keeps the k best keys for each query. Use either Offer or Merge on one of them.
class Ranking {
 public:
  static absl::StatusOr<Ranking> Make(int64_t queries, int64_t k);

  // `scores` are float32 [queries, count], of the rows from `first`, which is a multiple of 8.
  // `mask` is that of a ChainCall.
  void Offer(const Tensor& scores, int64_t first, const std::optional<Tensor>& mask);
  // `best` is a float32 result of top-k with the same k, whose indices count from `first`.
  void Merge(const ChainResult& best, int64_t first);

  // [queries, k]
  absl::StatusOr<ChainResult> Finish(DType dtype) &&;

 private:
  explicit Ranking(Tensor keys) : keys_(std::move(keys)) {}

  // 0 stands for no row.
  std::span<RankKey> KeysOf(int64_t query) {
    return {keys_.mutable_data<RankKey>() + query * keys_.dim(1),
            static_cast<size_t>(keys_.dim(1))};
  }

  Tensor keys_;             // int64, so that they can become the indices.
  bool are_heaps_ = false;  // With the worst key in front. If not, they fall.
};

}  // namespace quantd
