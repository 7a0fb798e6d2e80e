#include "ops/ranking.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <vector>

#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd {
namespace {

// `allowed` is null, or has a bit for each score.
void OfferScores(std::span<const float> scores, int64_t first, const uint8_t* allowed,
                 std::span<RankKey> heap) {
  float worst = ValueOfKey(heap.front());  // NaN until the heap has filled.
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] <= worst || (allowed != nullptr && (allowed[i / 8] >> i % 8 & 1) == 0)) continue;
    const RankKey key = RankKeyOf(scores[i], static_cast<uint32_t>(first + i));
    if (key < heap.front()) continue;
    std::ranges::pop_heap(heap, std::greater());
    heap.back() = key;
    std::ranges::push_heap(heap, std::greater());
    worst = ValueOfKey(heap.front());
  }
}

}  // namespace

absl::StatusOr<Ranking> Ranking::Make(int64_t queries, int64_t k) {
  ABSL_ASSIGN_OR_RETURN(Tensor keys, Tensor::Zeros(DType::kInt64, {queries, k}));
  return Ranking(std::move(keys));
}

void Ranking::Offer(const Tensor& scores, int64_t first, const std::optional<Tensor>& mask) {
  are_heaps_ = true;
  const int64_t count = scores.dim(1);
  const int64_t mask_pitch = mask && mask->dim(0) > 1 ? mask->dim(1) : 0;
  ParallelFor(keys_.dim(0), count, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      OfferScores({scores.data<float>() + query * count, static_cast<size_t>(count)}, first,
                  mask ? mask->data<uint8_t>() + query * mask_pitch + first / 8 : nullptr,
                  KeysOf(query));
    }
  });
}

void Ranking::Merge(const ChainResult& best, int64_t first) {
  const int64_t k = keys_.dim(1);
  ParallelFor(keys_.dim(0), 4 * k, [&](int64_t begin, int64_t end) {
    std::vector<RankKey> offered(k);
    std::vector<RankKey> both(2 * k);
    for (int64_t query = begin; query < end; ++query) {
      const float* values = best.y.data<float>() + query * k;
      const int64_t* indices = best.indices->data<int64_t>() + query * k;
      for (int64_t i = 0; i < k; ++i) {
        offered[i] =
            indices[i] < 0 ? 0 : RankKeyOf(values[i], static_cast<uint32_t>(first + indices[i]));
      }
      std::ranges::merge(KeysOf(query), offered, both.begin(), std::greater());
      std::copy_n(both.begin(), k, KeysOf(query).begin());
    }
  });
}

absl::StatusOr<ChainResult> Ranking::Finish(DType dtype) && {
  constexpr float kNoValue = -std::numeric_limits<float>::infinity();
  const int64_t k = keys_.dim(1);
  ABSL_ASSIGN_OR_RETURN(Tensor values, Tensor::Zeros(dtype, keys_.shape()));
  ParallelFor(keys_.dim(0), 16 * k, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      if (are_heaps_) std::ranges::sort_heap(KeysOf(query), std::greater());
      for (int64_t i = query * k; RankKey& key : KeysOf(query)) {
        StoreFloat(dtype, values.mutable_data(), i++, key == 0 ? kNoValue : ValueOfKey(key));
        key = key == 0 ? ~RankKey{0} : IndexOfKey(key);
      }
    }
  });
  return ChainResult{std::move(values), std::move(keys_)};
}

}  // namespace quantd
