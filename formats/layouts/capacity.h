// What a layout can hold, as data. Pack's refusals and its advice both come from here.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd::layouts {

struct Multiples {
  int n = 1;
  int k = 1;
};

// The matrices of one preset that a layout holds.
struct Capacity {
  Preset preset;
  Sparsity sparsity = Sparsity::kDense;
  std::vector<Multiples> multiples = {{}};  // The shape must suit one of these.
  std::vector<int> group_sizes;             // Empty for all that the preset has.
  std::vector<DType> scale_types;           // The same. Others are converted to the first.
  bool short_group = false;
  bool asymmetric = false;
  bool act_order = false;
  bool input_scale = false;
  bool scales_divide = false;                         // The convention of both tensor scales.
  absl::Status (*check)(const Quantized&) = nullptr;  // Any further limit.
};

// The same for w8a16, of a capacity for w4a16.
inline Capacity WithEightBits(Capacity capacity) {
  capacity.preset = Preset::kW8a16;
  return capacity;
}

// The errors of these two are a bare cause, such as "it has no act-order".
absl::Status CheckMultiples(const Capacity& capacity, int64_t n, int64_t k);
// The same weights in terms that the layout has. Appends to `notes` what the caller should know.
absl::StatusOr<Quantized> Fit(const Capacity& capacity, Quantized matrix,
                              std::vector<std::string>& notes);

// Drops zero points that are all the middle code, and offsets that are all 0.
void DropNeutralZeros(Quantized& matrix);
// Drops a g_idx that says no more than the group size.
void DropNeutralGroupIndex(Quantized& matrix);

// For layouts that spell out what the plain form may leave implied.
absl::StatusOr<Tensor> ZerosOf(const Quantized& matrix);
absl::StatusOr<Tensor> GroupIndexOf(const Quantized& matrix);

}  // namespace quantd::layouts
