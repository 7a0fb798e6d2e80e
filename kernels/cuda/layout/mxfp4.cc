#include "kernels/cuda/layout/mxfp4.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <span>
#include <utility>

#include "formats/experts.h"
#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/status.h"

namespace quantd::cuda {
namespace {

bool BlockIsZero(const QuantizedView& w, int64_t block) {
  constexpr int kBytes = kMxfp4GroupSize / 2;
  const std::span codes(static_cast<const uint8_t*>(w.codes) + block * kBytes, kBytes);
  return std::ranges::all_of(codes, [](uint8_t pair) { return (pair & 0x77) == 0; });
}

// The least and the greatest among the blocks of a row that are not all zeros, as they are stored.
std::pair<int, int> ExponentsOf(const QuantizedView& w, int64_t n) {
  const int64_t blocks = w.k / kMxfp4GroupSize;
  int least = UINT8_MAX;
  int greatest = 0;
  for (int64_t block = n * blocks; block < (n + 1) * blocks; ++block) {
    const int exponent = static_cast<const uint8_t*>(w.scales)[block];
    if ((exponent >= least && exponent <= greatest) || BlockIsZero(w, block)) continue;
    least = std::min(least, exponent);
    greatest = std::max(greatest, exponent);
  }
  return {least, greatest};
}

// Writes the e4m3 scales of row `n`, and returns the row's.
float NarrowRow(const QuantizedView& w, int64_t n, const Mxfp4Range& range, uint8_t* narrowed) {
  const int copies = kMxfp4GroupSize / range.group_size;
  const int64_t blocks = w.k / kMxfp4GroupSize;
  // At least 1, so that the row's scale is a normal number.
  const int of_row = std::max(ExponentsOf(w, n).second - range.greatest_exponent, 1);
  for (int64_t block = n * blocks; block < (n + 1) * blocks; ++block) {
    const int left = std::clamp(static_cast<const uint8_t*>(w.scales)[block] - of_row,
                                range.least_exponent, range.greatest_exponent);
    std::fill_n(narrowed + copies * block, copies,
                EncodeE4m3(DecodeE8m0(static_cast<uint8_t>(left + 127))));
  }
  return DecodeE8m0(static_cast<uint8_t>(of_row));
}

}  // namespace

int Mxfp4ScaleSpread(const Quantized& matrix) {
  if (!IsMxfp4(matrix.scheme.preset)) return 0;
  std::mutex mutex;
  int spread = 0;
  for (int64_t expert = 0; expert < MatrixCount(matrix); ++expert) {
    const Quantized own = ExpertOf(matrix, expert);
    const QuantizedView w = own.View();
    ParallelFor(w.n, w.k / kMxfp4GroupSize, [&](int64_t begin, int64_t end) {
      int widest = 0;
      for (int64_t n = begin; n < end; ++n) {
        const auto [least, greatest] = ExponentsOf(w, n);
        widest = std::max(widest, greatest - least);
      }
      const std::scoped_lock lock(mutex);
      spread = std::max(spread, widest);
    });
  }
  return spread;
}

absl::StatusOr<NarrowedMxfp4> NarrowMxfp4(const Quantized& matrix, const Mxfp4Range& range) {
  NarrowedMxfp4 result{matrix, std::vector<float>(matrix.n)};
  result.matrix.scheme.group_size = range.group_size;
  ABSL_ASSIGN_OR_RETURN(result.matrix.scales,
                        Tensor::Zeros(DType::kE4m3, {matrix.n, matrix.k / range.group_size}));
  auto* narrowed = result.matrix.scales->mutable_data<uint8_t>();
  const QuantizedView w = matrix.View();
  ParallelFor(matrix.n, matrix.k / kMxfp4GroupSize, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) result.row_scales[n] = NarrowRow(w, n, range, narrowed);
  });
  return result;
}

}  // namespace quantd::cuda
