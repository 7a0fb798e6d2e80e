#include "ops/quantize_survey.h"

#include <algorithm>
#include <cmath>
#include <functional>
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
float LargestByBits(const Tensor& tensor, int64_t begin, int64_t end) {
  const Bits* bits = tensor.data<Bits>();
  Bits largest = 0;
  for (int64_t i = begin; i < end; ++i) {
    largest = std::max(largest, static_cast<Bits>(bits[i] & std::numeric_limits<Bits>::max()));
  }
  if constexpr (sizeof(Bits) == sizeof(float)) return BitsToFloat(largest);
  return tensor.dtype() == DType::kFloat16 ? DecodeFloat16(largest) : DecodeBFloat16(largest);
}

float LargestBetween(const Tensor& tensor, int64_t begin, int64_t end) {
  return tensor.dtype() == DType::kFloat32 ? LargestByBits<int32_t>(tensor, begin, end)
                                           : LargestByBits<int16_t>(tensor, begin, end);
}

// Sums in another order or in 16 bits leave the halves a little apart. A triangle alone, or a
// matrix that is no X^T X, leaves them far apart.
absl::Status CheckSymmetric(const Tensor& hessian, std::span<const float> diagonal) {
  constexpr int64_t kSide = 32;
  constexpr double kSlack = 0x1p-6;
  const int64_t k = hessian.dim(0);
  const auto differs = [&](int64_t i, int64_t j) {
    const double gap = double{hessian.FloatAt(i * k + j)} - hessian.FloatAt(j * k + i);
    return gap * gap > kSlack * kSlack * diagonal[i] * diagonal[j];
  };
  const auto search = [&](int64_t band) -> std::optional<int64_t> {
    for (int64_t first = 0; first <= band * kSide; first += kSide) {
      for (int64_t i = band * kSide; i < std::min((band + 1) * kSide, k); ++i) {
        for (int64_t j = first; j < std::min(first + kSide, i); ++j) {
          if (differs(i, j)) return i * k + j;
        }
      }
    }
    return std::nullopt;
  };
  const std::optional<int64_t> band =
      FindFirst(CeilDiv(k, kSide), kSide * k, [&](int64_t i) { return search(i).has_value(); });
  if (!band) return absl::OkStatus();
  const int64_t index = search(*band).value_or(0);
  const int64_t mirror = index % k * k + index / k;
  return InvalidArgument("hessian", PositionText(hessian.shape(), index), " is ",
                         hessian.FloatAt(index), ", but hessian",
                         PositionText(hessian.shape(), mirror), " is ", hessian.FloatAt(mirror),
                         "; give all of X^T X, which is symmetric");
}

}  // namespace

float LargestMagnitude(const Tensor& tensor) {
  std::mutex mutex;
  uint32_t largest = 0;
  ParallelFor(tensor.size(), /*cost_per_item=*/1, [&](int64_t begin, int64_t end) {
    const uint32_t local = FloatToBits(LargestBetween(tensor, begin, end));
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, local);
  });
  return BitsToFloat(largest);
}

absl::StatusOr<Tensor> LargestOfBlocks(const Tensor& source) {
  const int64_t n = source.dim(0);
  const int64_t k = source.dim(1);
  const Shape shape = ScalesShape({Preset::kFp8, kFp8BlockSize}, n, k);
  ABSL_ASSIGN_OR_RETURN(Tensor largest, Tensor::Zeros(DType::kFloat32, shape));
  ParallelFor(shape[0], kFp8BlockSize * k, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * kFp8BlockSize; row < std::min(end * kFp8BlockSize, n); ++row) {
      float* block = largest.mutable_data<float>() + row / kFp8BlockSize * shape[1];
      for (int64_t first = 0; first < k; first += kFp8BlockSize, ++block) {
        const int64_t last = std::min(first + kFp8BlockSize, k);
        *block = std::max(*block, LargestBetween(source, row * k + first, row * k + last));
      }
    }
  });
  return largest;
}

absl::StatusOr<Calibration> MakeCalibration(const Tensor& hessian, int64_t k, double damping) {
  if (!IsWideFloat(hessian.dtype()) || hessian.shape() != Shape{k, k}) {
    return InvalidArgument("hessian is ", hessian.Describe(), ", but the sources have ", k,
                           " inputs; give X^T X as float32 ", ShapeText({{k, k}}));
  }
  const auto refuse = [&](int64_t i, std::string_view rule) {
    return InvalidArgument("hessian", PositionText(hessian.shape(), i), " is ", hessian.FloatAt(i),
                           rule);
  };
  if (!IsFinite(LargestMagnitude(hessian))) {
    const auto not_finite = [&](int64_t i) { return !IsFinite(hessian.FloatAt(i)); };
    return refuse(FindFirst(k * k, 1, not_finite).value_or(0),
                  "; it must be finite, so sum X^T X in float32");
  }
  std::vector<float> diagonal(k);
  for (int64_t i = 0; i < k; ++i) {
    diagonal[i] = hessian.FloatAt(i * k + i);
    if (diagonal[i] < 0) return refuse(i * k + i, "; give X^T X, whose diagonal is not negative");
  }
  ABSL_RETURN_IF_ERROR(CheckSymmetric(hessian, diagonal));
  Calibration calibration{hessian, std::vector<int32_t>(k), damping};
  std::iota(calibration.order.begin(), calibration.order.end(), 0);
  std::ranges::stable_sort(calibration.order, std::greater(),
                           [&](int32_t i) { return diagonal[i]; });
  return calibration;
}

absl::StatusOr<std::optional<ActOrder>> MakeActOrder(const Tensor& g_idx, const Scheme& scheme,
                                                     int64_t k) {
  if (!IsWeightOnlyInteger(scheme.preset) || scheme.sparsity != Sparsity::kDense) {
    return InvalidArgument("g_idx is set, but ", Describe(scheme),
                           " has no act-order; leave it out, or use dense w4a16 or w8a16");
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
      // A source in shared memory may have changed since its check, and NaN cannot be sorted.
      blocks[block] = {std::fmin(squares, HUGE_VAL), block};
    }
  });
  const int64_t count = std::llround(share * static_cast<double>(pruned.size()));
  std::ranges::nth_element(blocks, blocks.begin() + count);
  for (int64_t i = 0; i < count; ++i) pruned.mutable_data<uint8_t>()[blocks[i].second] = 1;
  return pruned;
}

}  // namespace quantd
