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

bool AllowsAny(const uint8_t* bits, int64_t bytes) {
  std::array<uint64_t, kMaskRunRows / 64> words{};
  if (bytes < int64_t{sizeof(words)}) {
    return std::any_of(bits, bits + bytes, [](uint8_t byte) { return byte != 0; });
  }
  std::memcpy(words.data(), bits, sizeof(words));
  return (words[0] | words[1] | words[2] | words[3]) != 0;
}

// The runs of rows in which some query allows one.
std::vector<RowRange> AllowedRuns(const Tensor& mask, int64_t n) {
  const int64_t row_bytes = mask.dim(1);
  std::vector<uint8_t> allowed(CeilDiv(n, kMaskRunRows));
  for (int64_t query = 0, left = std::ssize(allowed); query < mask.dim(0) && left > 0; ++query) {
    const uint8_t* bits = mask.data<uint8_t>() + query * row_bytes;
    for (int64_t run = 0; run < std::ssize(allowed); ++run) {
      const int64_t first = run * kMaskRunRows / 8;
      if (allowed[run] != 0 || !AllowsAny(bits + first, row_bytes - first)) continue;
      allowed[run] = 1;
      --left;
    }
  }
  std::vector<RowRange> runs;
  for (auto begin = std::ranges::find(allowed, 1); begin != allowed.end();) {
    const auto end = std::find(begin, allowed.end(), 0);
    const int64_t first = (begin - allowed.begin()) * kMaskRunRows;
    runs.push_back({first, std::min((end - begin) * kMaskRunRows, n - first)});
    begin = std::find(end, allowed.end(), 1);
  }
  return runs;
}

absl::InlinedVector<RowRange, 1> RankedRows(const Tensor& mask, const Quantized& matrix) {
  const std::vector<RowRange> runs = AllowedRuns(mask, matrix.n);
  if (runs.empty()) return {{0, std::min(kMaskRunRows, matrix.n)}};
  std::vector<int64_t> gaps;
  for (size_t i = 1; i < runs.size(); ++i) {
    gaps.push_back(runs[i].first - runs[i - 1].first - runs[i - 1].count);
  }
  int64_t least_gap = kLeastGapBytes / CeilDiv(matrix.k * CodeBits(matrix.scheme.preset), 8);
  if (gaps.size() >= kMostRankedRanges) {
    const auto too_many = gaps.begin() + kMostRankedRanges - 1;
    std::ranges::nth_element(gaps, too_many, std::greater());
    least_gap = std::max(least_gap, *too_many + 1);
  }
  absl::InlinedVector<RowRange, 1> ranges;
  for (const RowRange& run : runs) {
    if (ranges.empty() || run.first - ranges.back().first - ranges.back().count >= least_gap) {
      ranges.push_back(run);
    } else {
      ranges.back().count = run.first + run.count - ranges.back().first;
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
      const int rest = (from[last] | (spills ? from[bytes] << 8 : 0)) >> shift;
      to[last] = static_cast<uint8_t>(rest & 0xFF >> (8 * bytes - count));
    }
  });
  return slice;
}

absl::Status AddMask(const RowOptions& rows, ChainCall& call) {
  const Quantized& matrix = *call.products.back().matrix;
  ABSL_ASSIGN_OR_RETURN(const Tensor mask, CheckMask(*rows.mask, matrix.n, call.y_shape));
  call.params.mask = mask.dim(0) == 1 ? MaskKind::kForAll : MaskKind::kForEach;
  if (rows.are_elsewhere) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(call.mask, SliceMask(mask, 0, matrix.n));
  call.params.ranked_rows = RankedRows(*call.mask, matrix);
  return absl::OkStatus();
}

}  // namespace quantd
