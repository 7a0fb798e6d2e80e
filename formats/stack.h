#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd {

// Beside the codes, these have a row for each row of scales.
inline constexpr std::array kRowTensors = {&Quantized::scales, &Quantized::zeros,
                                           &Quantized::offsets, &Quantized::channel_scales,
                                           &Quantized::kept_positions};

// Joins one or more tensors of one type along their first axis, in which alone they differ.
absl::StatusOr<Tensor> Concatenate(std::span<const Tensor> parts);

// Refuses block number `index` unless it has the K, scheme, type of scales and input_scale of the
// first.
absl::Status CheckAlike(const Quantized& block, size_t index, const Quantized& first);

// One matrix from the rows of one or more valid ones, in order. They must be alike, and agree in
// g_idx and their tensor scale. Blocks with experts join along that axis, by StackExperts. The
// result shares no memory with them.
absl::StatusOr<Quantized> StackRows(std::span<const Quantized> blocks);

// Rows [first, first + count) of a valid matrix without experts, sharing its memory. Under block
// sparsity both are multiples of the block size, and in fp8 with blocks `first` is.
absl::StatusOr<Quantized> SliceRows(const Quantized& matrix, int64_t first, int64_t count);

// How many rows of `row_bytes` each make a band of about `band_bytes`: a multiple of every block
// size and of every panel's height, or else all `n`.
constexpr int64_t BandRows(int64_t n, int64_t row_bytes, int64_t band_bytes) {
  constexpr int64_t kMultiple = 256;
  return std::min(n, std::max<int64_t>(band_bytes / row_bytes / kMultiple, 1) * kMultiple);
}

// At least the size of every SliceRows of `rows` rows that starts at a multiple of that.
int64_t LargestSliceBytes(const Quantized& matrix, int64_t rows);

}  // namespace quantd
