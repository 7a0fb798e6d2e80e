#include "kernels/quantize/survey.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd {
namespace {

// Without their signs, floats order as their bits do, with infinity and NaN last.
template <typename Bits>
float LargestByBits(const Tensor& tensor) {
  const Bits* bits = tensor.data<Bits>();
  std::mutex mutex;
  Bits largest = 0;
  ParallelFor(tensor.size(), /*cost_per_item=*/1, [&](int64_t begin, int64_t end) {
    Bits local = 0;
    for (int64_t i = begin; i < end; ++i) {
      local = std::max(local, static_cast<Bits>(bits[i] & std::numeric_limits<Bits>::max()));
    }
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, local);
  });
  if constexpr (sizeof(Bits) == sizeof(float)) return BitsToFloat(largest);
  return tensor.dtype() == DType::kFloat16 ? DecodeFloat16(largest) : DecodeBFloat16(largest);
}

}  // namespace

float LargestMagnitude(const Tensor& tensor) {
  return tensor.dtype() == DType::kFloat32 ? LargestByBits<int32_t>(tensor)
                                           : LargestByBits<int16_t>(tensor);
}

absl::StatusOr<std::optional<ActOrder>> PlanActOrder(const Tensor& g_idx, const Scheme& scheme,
                                                     int64_t k) {
  if (scheme.preset != Preset::kW4a16 || scheme.sparsity != Sparsity::kDense) {
    return InvalidArgument("g_idx is set, but ", Describe(scheme),
                           " has no act-order; leave it out, or use dense w4a16");
  }
  if (g_idx.dtype() != DType::kInt32 || g_idx.shape() != Shape{k}) {
    return InvalidArgument("g_idx is ", g_idx.Describe(), ", but the source has ", k,
                           " inputs; use int32 [", k, "]");
  }
  const int64_t groups = GroupCount(scheme, k);
  ActOrder order;
  ABSL_ASSIGN_OR_RETURN(order.g_idx, g_idx.Clone());
  ABSL_ASSIGN_OR_RETURN(order.group_starts, Tensor::Zeros(DType::kInt32, {groups + 1}));
  const auto* group_of = order.g_idx.data<int32_t>();
  const std::span starts(order.group_starts.mutable_data<int32_t>(), groups + 1);
  bool in_order = true;
  for (int64_t i = 0; i < k; ++i) {
    if (group_of[i] < 0 || group_of[i] >= groups) {
      return InvalidArgument("g_idx[", i, "] is ", group_of[i], ", but a row has ", groups,
                             " groups; use 0 to ", groups - 1);
    }
    in_order = in_order && group_of[i] == GroupOf({.scheme = scheme}, i);
    ++starts[group_of[i] + 1];
  }
  if (in_order) return std::nullopt;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  ABSL_ASSIGN_OR_RETURN(order.members, Tensor::Zeros(DType::kInt32, {k}));
  std::vector<int32_t> next(starts.begin(), starts.end());
  for (int32_t i = 0; i < k; ++i) order.members.mutable_data<int32_t>()[next[group_of[i]]++] = i;
  return order;
}

absl::StatusOr<Tensor> ChooseBlocksToPrune(const Tensor& source, int block_size, double share) {
  const int64_t k = source.dim(1);
  const int64_t columns = k / block_size;
  ABSL_ASSIGN_OR_RETURN(Tensor pruned,
                        Tensor::Zeros(DType::kUInt8, {source.dim(0) / block_size, columns}));
  std::vector<std::pair<double, int64_t>> blocks(pruned.size());
  ParallelFor(pruned.size(), int64_t{block_size} * block_size, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t corner = (block / columns * k + block % columns) * block_size;
      double squares = 0;
      for (int64_t row = 0; row < block_size; ++row) {
        for (int64_t column = 0; column < block_size; ++column) {
          const double weight = source.FloatAt(corner + row * k + column);
          squares += weight * weight;
        }
      }
      blocks[block] = {squares, block};
    }
  });
  const int64_t count = std::llround(share * static_cast<double>(pruned.size()));
  std::ranges::nth_element(blocks, blocks.begin() + count);
  for (int64_t i = 0; i < count; ++i) pruned.mutable_data<uint8_t>()[blocks[i].second] = 1;
  return pruned;
}

}  // namespace quantd
