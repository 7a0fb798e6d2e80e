#include "ops/mask.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <vector>

#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd {
namespace {

constexpr int64_t kMaskRunRows = 256;
// Reading so many bytes of weights takes a GPU about as long as starting on another range.
constexpr int64_t kLeastGapBytes = int64_t{16} << 20;
constexpr size_t kMostRankedRanges = 32;

// Whether some query allows a row of that run.
bool AllowsAny(const uint8_t* bits, int64_t queries, int64_t n, int64_t run) {
  constexpr int64_t kRunBytes = kMaskRunRows / 8;
  const int64_t rows = std::min(n - run * kMaskRunRows, kMaskRunRows);
  std::array<uint64_t, kMaskRunRows / 64> words{};
  bits += run * kRunBytes;
  for (int64_t query = 0; query < queries; ++query, bits += CeilDiv(n, 8)) {
    if (rows == kMaskRunRows) {
      std::memcpy(words.data(), bits, kRunBytes);
    } else {
      std::memcpy(words.data(), bits, rows / 8);
      if (rows % 8 != 0 && bits[rows / 8] % (1 << rows % 8) != 0) return true;
    }
    if ((words[0] | words[1] | words[2] | words[3]) != 0) return true;
  }
  return false;
}

// What is left without the excluded runs at either end, and those that make a gap of `least_gap`
// rows. It leaps by that gap, and so reads little of a mask that allows much.
std::vector<RowRange> AllowedRanges(const Tensor& mask, int64_t n, int64_t least_gap) {
  const int64_t runs = CeilDiv(n, kMaskRunRows);
  const int64_t leap = std::max<int64_t>(CeilDiv(least_gap, kMaskRunRows), 1);
  const auto allows = [bits = mask.data<uint8_t>(), queries = mask.dim(0), n](int64_t run) {
    return AllowsAny(bits, queries, n, run);
  };
  std::vector<RowRange> ranges;
  for (int64_t first = 0; first < runs; ++first) {
    if (!allows(first)) continue;
    int64_t last = first;
    for (int64_t run = std::min(last + leap, runs - 1); run > last;) {
      if (allows(run)) {
        last = run;
        run = std::min(last + leap, runs - 1);
      } else {
        --run;
      }
    }
    const int64_t end = std::min((last + 1) * kMaskRunRows, n);
    ranges.push_back({first * kMaskRunRows, end - first * kMaskRunRows});
    first = last + leap;
  }
  return ranges;
}

absl::InlinedVector<RowRange, 1> RankedRows(const Tensor& mask, const Quantized& matrix) {
  const int64_t row_bytes = CeilDiv(matrix.k * CodeBits(matrix.scheme.preset), 8);
  const std::vector<RowRange> allowed = AllowedRanges(mask, matrix.n, kLeastGapBytes / row_bytes);
  if (allowed.empty()) return {{0, std::min(kMaskRunRows, matrix.n)}};
  std::vector<int64_t> gaps;
  for (size_t i = 1; i < allowed.size(); ++i)
    gaps.push_back(allowed[i].first - allowed[i - 1].end());
  int64_t least_gap = 0;
  if (gaps.size() >= kMostRankedRanges) {
    const auto too_many = gaps.begin() + kMostRankedRanges - 1;
    std::ranges::nth_element(gaps, too_many, std::greater());
    least_gap = *too_many + 1;
  }
  absl::InlinedVector<RowRange, 1> ranges;
  for (const RowRange& range : allowed) {
    if (ranges.empty() || range.first - ranges.back().end() >= least_gap) {
      ranges.push_back(range);
    } else {
      ranges.back().count = range.end() - ranges.back().first;
    }
  }
  return ranges;
}

}  // namespace

absl::StatusOr<Tensor> CheckMask(const Tensor& mask, int64_t n, const Shape& x_shape) {
  const int64_t bytes = CeilDiv(n, 8);
  Shape for_each = x_shape;
  for_each.back() = bytes;
  const Shape& shape = mask.shape();
  if (mask.dtype() == DType::kUInt8 &&
      (shape == Shape{bytes} || shape == Shape{1, bytes} || shape == for_each)) {
    return mask.Reshaped({mask.size() / bytes, bytes});
  }
  return InvalidArgument("mask is ", mask.Describe(), ", but ", n,
                         " rows are ranked; pack a bit for each into uint8 [", bytes,
                         "] for all queries, or ", ShapeText(for_each), " for each");
}

absl::StatusOr<Tensor> SliceMask(const Tensor& mask, int64_t first, int64_t count) {
  const int64_t bytes = CeilDiv(count, 8);
  const int shift = static_cast<int>(first % 8);
  if (mask.dim(0) == 1 && shift == 0) {
    return mask.Reshaped({mask.size()}).Rows(first / 8, bytes).Reshaped({1, bytes});
  }
  const bool spills = first / 8 + bytes < mask.dim(1);
  ABSL_ASSIGN_OR_RETURN(Tensor slice, Tensor::Zeros(DType::kUInt8, {mask.dim(0), bytes}));
  ParallelFor(mask.dim(0), bytes, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) {
      const uint8_t* from = mask.data<uint8_t>() + query * mask.dim(1) + first / 8;
      uint8_t* to = slice.mutable_data<uint8_t>() + query * bytes;
      const int64_t last = bytes - 1;
      if (shift == 0) {
        std::memcpy(to, from, last);
      } else {
        for (int64_t i = 0; i < last; ++i) {
          to[i] = static_cast<uint8_t>(from[i] >> shift | from[i + 1] << (8 - shift));
        }
      }
      to[last] = static_cast<uint8_t>((from[last] | (spills ? from[bytes] << 8 : 0)) >> shift);
    }
  });
  return slice;
}

absl::Status AddMask(const RowOptions& rows, ChainCall& call) {
  const Quantized& matrix = *call.products.back().matrix;
  ABSL_ASSIGN_OR_RETURN(const Tensor mask, CheckMask(*rows.mask, matrix.n, call.y_shape));
  call.params.mask = mask.dim(0) == 1 ? MaskKind::kForAll : MaskKind::kForEach;
  if (rows.are_elsewhere) return absl::OkStatus();
  call.mask = mask;
  call.params.ranked_rows = RankedRows(mask, matrix);
  return absl::OkStatus();
}

}  // namespace quantd
