#include "kernels/cuda/layout/mxfp4.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <span>

#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd::cuda {
namespace {

bool BlockIsZero(const QuantizedView& w, int64_t block) {
  constexpr int kBytes = kMxfp4GroupSize / 2;
  const std::span codes(static_cast<const uint8_t*>(w.codes) + block * kBytes, kBytes);
  return std::ranges::all_of(codes, [](uint8_t pair) { return (pair & 0x77) == 0; });
}

// Writes the e4m3 scales of row `n`, and returns the row's. Empty if they do not
// fit.
std::optional<float> NarrowRow(const QuantizedView& w, int64_t n, const Mxfp4Range& range,
                               uint8_t* narrowed) {
  const int copies = kMxfp4GroupSize / range.group_size;
  const int64_t blocks = w.k / kMxfp4GroupSize;
  const auto* exponents = static_cast<const uint8_t*>(w.scales);
  int greatest = range.greatest_exponent + 1;  // So that the row's scale is a normal number.
  for (int64_t block = n * blocks; block < (n + 1) * blocks; ++block) {
    if (exponents[block] > greatest && !BlockIsZero(w, block)) greatest = exponents[block];
  }
  const int of_row = greatest - range.greatest_exponent;
  for (int64_t block = n * blocks; block < (n + 1) * blocks; ++block) {
    const int left = exponents[block] - of_row;
    const int kept = std::clamp(left, range.least_exponent, range.greatest_exponent);
    if (kept != left && !BlockIsZero(w, block)) return std::nullopt;
    std::fill_n(narrowed + copies * block, copies,
                EncodeE4m3(DecodeE8m0(static_cast<uint8_t>(kept + 127))));
  }
  return DecodeE8m0(static_cast<uint8_t>(of_row));
}

}  // namespace

absl::StatusOr<std::optional<NarrowedMxfp4>> NarrowMxfp4(const Quantized& matrix,
                                                         const Mxfp4Range& range) {
  NarrowedMxfp4 result{matrix, std::vector<float>(matrix.n)};
  result.matrix.scheme.group_size = range.group_size;
  ABSL_ASSIGN_OR_RETURN(result.matrix.scales,
                        Tensor::Zeros(DType::kE4m3, {matrix.n, matrix.k / range.group_size}));
  auto* narrowed = result.matrix.scales->mutable_data<uint8_t>();
  const QuantizedView w = matrix.View();
  std::atomic<bool> fits = true;
  ParallelFor(matrix.n, matrix.k / kMxfp4GroupSize, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const std::optional<float> scale = NarrowRow(w, n, range, narrowed);
      if (!scale) fits = false;
      result.row_scales[n] = scale.value_or(0);
    }
  });
  if (!fits) return std::nullopt;
  return result;
}

}  // namespace quantd::cuda
