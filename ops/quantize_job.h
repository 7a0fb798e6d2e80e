// A device's share of Quantize: to prune one source, round it to dense codes and measure each row's
// loss. Rows are independent. The steps here are those that all devices take alike.

#pragma once

#include <cmath>
#include <cstdint>

#include "formats/decode.h"
#include "formats/rules/clipping.h"
#include "formats/rules/pruning.h"
#include "formats/rules/rules.h"

namespace quantd {

// So that every device reports the same bits, a row's squares are summed in one order. Each piece
// of kPieceSize inputs is summed in float32, in rising k. Piece p joins lane p % kLossLanes in
// float64, in rising p. Then neighbouring lanes are added in pairs until one is left.
inline constexpr int kPieceSize = 16;
inline constexpr int kLossLanes = 128;

// The loss of a piece. Squares are those of the numbers times RoundingJob::loss_unit.
struct PieceLoss {
  float error_squares = 0;
  float source_squares = 0;
  float largest_error = 0;
  int32_t dropped_nonzeros = 0;

  // `kept` is `source` after pruning.
  QUANTD_HD void Add(float source, float kept, float decoded, float unit) {
    Add(source, decoded - source, unit);
    dropped_nonzeros += kept != source ? 1 : 0;
  }

  QUANTD_HD void Add(float source, float error, float unit) {
    error_squares = fmaf(error * unit, error * unit, error_squares);
    source_squares = fmaf(source * unit, source * unit, source_squares);
    largest_error = fmaxf(largest_error, fabsf(error));
  }
};

// The loss of a row, or of one of its lanes.
struct RowLoss {
  double error_squares = 0;  // Not finite if a scale or a decoded weight overflowed.
  double source_squares = 0;
  float largest_error = 0;
  int32_t dropped_nonzeros = 0;

  QUANTD_HD void Add(const PieceLoss& piece) {
    Merge({piece.error_squares, piece.source_squares, piece.largest_error, piece.dropped_nonzeros});
  }

  QUANTD_HD void Merge(const RowLoss& other) {
    error_squares += other.error_squares;
    source_squares += other.source_squares;
    largest_error = other.largest_error > largest_error ? other.largest_error : largest_error;
    dropped_nonzeros += other.dropped_nonzeros;
  }
};

// Overwrites `lanes`. Those from `count` on are taken to be empty.
inline RowLoss FoldLanes(RowLoss* lanes, int64_t count = kLossLanes) {
  for (int distance = 1; distance < count; distance *= 2) {
    for (int lane = 0; lane + distance < count; lane += 2 * distance) {
      lanes[lane].Merge(lanes[lane + distance]);
    }
  }
  return lanes[0];
}

// The pointers are into the memory of the device that does the job; null for absent tensors.
struct RoundingJob {
  int rule = 0;
  rules::Setting setting;
  int64_t n = 0;
  int64_t k = 0;
  // A power of two that keeps squares within float32's range; 1 for all ordinary sources.
  float loss_unit = 1;
  bool searches = false;  // Whether each group's range is that of its best trial.

  // The tensors of QuantizeSource.
  const void* source = nullptr;
  const int32_t* g_idx = nullptr;
  const int32_t* members = nullptr;
  const int32_t* group_starts = nullptr;
  const uint8_t* pruned_blocks = nullptr;
  const float* shared_largest = nullptr;

  // The device writes every byte of these: a dense matrix in the plain form, and `n` losses.
  // Where rows share their scales, each gets a copy.
  void* codes = nullptr;
  void* scales = nullptr;
  uint8_t* zeros = nullptr;
  uint16_t* offsets = nullptr;
  float* channel_scales = nullptr;
  RowLoss* losses = nullptr;

  bool ByOwnRule() const { return rules::Table::kInfos[rule].name == rules::kOwnName; }
  QUANTD_HD int64_t groups() const { return GroupCount(setting.scheme, k); }

  // A group holds Member(i) for i from GroupStart(group) up to GroupStart(group + 1).
  QUANTD_HD int64_t GroupStart(int64_t group) const {
    if (group_starts != nullptr) return group_starts[group];
    const int size = setting.scheme.group_size;
    if (!setting.scheme.grouped()) return group * k;
    return group * size < k ? group * size : k;
  }
  QUANTD_HD int64_t Member(int64_t i) const { return members != nullptr ? members[i] : i; }

  QUANTD_HD float Source(int64_t row, int64_t column) const {
    return LoadFloat(setting.source_type, source, row * k + column);
  }

  QUANTD_HD bool InPrunedBlock(int64_t row, int64_t column) const {
    const int side = setting.scheme.block_size;
    return pruned_blocks != nullptr && pruned_blocks[row / side * (k / side) + column / side] != 0;
  }

  // The source after pruning.
  QUANTD_HD float Kept(int64_t row, int64_t column) const {
    if (InPrunedBlock(row, column)) return 0;
    if (setting.scheme.sparsity == Sparsity::kTwoOfFour) {
      const int64_t first = column / 4 * 4;
      const float quad[] = {Source(row, first), Source(row, first + 1), Source(row, first + 2),
                            Source(row, first + 3)};
      // Unrolled, this indexes `quad` by constants, which keeps it in a GPU's registers.
      for (int i = 0; i < 4; ++i) {
        if (first + i == column && !rules::KeptOfFour(quad, i)) return 0;
      }
    }
    return Source(row, column);
  }

  QUANTD_HD float ChannelScaleFor(rules::Range range) const {
    return channel_scales != nullptr ? rules::Table::ChannelScaleFor(rule, setting, range) : 0;
  }

  // `range` is a group's own, or that of a trial.
  QUANTD_HD rules::GroupFit Fit(rules::Range range, float channel_scale) const {
    return rules::WithSign(rules::Table::Fit(rule, setting, rules::Unswapped(range), channel_scale),
                           range);
  }

  QUANTD_HD rules::TrialLevels Trial(rules::Range range, int trial) const {
    const rules::Range tried = rules::TrialRange(range, rules::TrialFactor(setting, trial));
    return rules::TrialLevels::Of(Fit(tried, ChannelScaleFor(tried)).encoder);
  }

  // What a trial loses, in its squared steps. `importance` is null, or weighs each input.
  QUANTD_HD float TrialSquares(int64_t row, int64_t group, const rules::TrialLevels& levels,
                               const float* importance = nullptr) const {
    const bool e2m1 = CodeTypeOf(setting.scheme.preset) == CodeType::kE2m1;
    const auto [reciprocal, low, high] = levels;
    const int64_t end = GroupStart(group + 1);
    rules::TrialSums sums;
    for (int64_t i = GroupStart(group); i < end; ++i) {
      const float steps = Kept(row, Member(i)) * reciprocal;
      sums.Add(steps,
               e2m1 ? rules::Miss<true>(steps, low, high) : rules::Miss<false>(steps, low, high),
               importance != nullptr ? importance[Member(i)] : 1);
    }
    return rules::PenalizesShrinking(setting.scheme.preset) ? sums.Penalized() : sums.misses;
  }

  QUANTD_HD void StoreParams(int64_t index, const GroupParams& params) const {
    if (scales != nullptr) StoreScale(setting.scale_type, scales, index, params.scale);
    if (zeros != nullptr) zeros[index] = static_cast<uint8_t>(params.zero);
    if (offsets != nullptr) offsets[index] = EncodeFloat16(params.offset);
  }

  // Fits a group and stores its parameters.
  QUANTD_HD rules::Encoder FitGroup(int64_t row, int64_t group, rules::Range range,
                                    float channel_scale) const {
    if (shared_largest != nullptr) {
      range = {0, shared_largest[row / kFp8BlockSize * groups() + group]};
    }
    const rules::GroupFit fit = Fit(range, channel_scale);
    StoreParams(row * groups() + group, fit.params);
    if (channel_scales != nullptr && group == 0) channel_scales[row] = channel_scale;
    return fit.encoder;
  }

  // The bits of the code of a kept weight. w16a16 ignores the encoder.
  QUANTD_HD uint32_t Code(const rules::Encoder& encoder, float kept) const {
    if (CodeTypeOf(setting.scheme.preset) != CodeType::kHalf) return encoder.Code(kept) & 0xFF;
    return setting.scale_type == DType::kBFloat16 ? EncodeBFloat16(kept) : EncodeFloat16(kept);
  }

  // Stores the codes of an even column and the next. Past the end of the row, `second` is 0.
  QUANTD_HD void StorePair(int64_t row, int64_t column, uint32_t first, uint32_t second) const {
    const int bits = CodeBits(setting.scheme.preset);
    if (bits == 4) {
      static_cast<uint8_t*>(codes)[row * CeilDiv(k, 2) + column / 2] =
          static_cast<uint8_t>(first | second << 4);
      return;
    }
    for (int i = 0; i < 2 && column + i < k; ++i) {
      const uint32_t code = i == 0 ? first : second;
      if (bits == 8) {
        static_cast<uint8_t*>(codes)[row * k + column + i] = static_cast<uint8_t>(code);
      } else {
        static_cast<uint16_t*>(codes)[row * k + column + i] = static_cast<uint16_t>(code);
      }
    }
  }

  // What has been written so far.
  QUANTD_HD QuantizedView View() const {
    return {.scheme = {setting.scheme.preset, setting.scheme.group_size, setting.scheme.symmetric},
            .n = n,
            .k = k,
            .float_type = setting.scale_type,
            .tensor_scale = setting.tensor_scale,
            .codes = codes,
            .scales = scales,
            .zeros = zeros,
            .offsets = offsets,
            .g_idx = g_idx,
            .channel_scales = channel_scales};
  }
};

}  // namespace quantd
