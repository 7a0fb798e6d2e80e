// Which block does which part of a GEMM.
//
// The steps of all tiles are laid end to end, and each block takes an equal run of them. A run may
// begin or end inside a tile; such a tile is shared by consecutive blocks, and each block shares at
// most two: its first and its last.

#pragma once

#include <bit>
#include <cstdint>

#include "formats/host_device.h"
#include "kernels/cuda/common/divisor.h"

namespace quantd::cuda {

// Numbers the tiles so that blocks which run together find most of what they read in L2. A *swizzle
// group* of token tiles, whose activations fit there, meets all the weights before the next one
// starts.
class TileOrder {
 public:
  struct Place {
    uint32_t row_tile;
    uint32_t token_tile;
  };

  TileOrder() = default;
  // With `pairs`, row_tiles is even, and tiles 2i and 2i + 1 have the same tokens.
  TileOrder(int64_t row_tiles, int64_t token_tiles, int64_t most_width, bool pairs)
      : pair_shift_(pairs ? 1 : 0),
        last_group_(CeilDiv(token_tiles, most_width) - 1),
        width_(CeilDiv(token_tiles, last_group_ + 1)),
        last_width_(token_tiles - int64_t{last_group_} * width_.value()),
        group_size_((row_tiles >> pair_shift_) * width_.value()) {}

  QUANTD_HD Place PlaceOf(uint32_t tile) const {
    const uint32_t group = group_size_.Quotient(tile >> pair_shift_);
    const uint32_t in_group = group_size_.Remainder(tile >> pair_shift_);
    const Divisor& width = group == last_group_ ? last_width_ : width_;
    return {width.Quotient(in_group) << pair_shift_ | (tile & pair_shift_),
            group * width_.value() + width.Remainder(in_group)};
  }

 private:
  uint32_t pair_shift_ = 0;
  uint32_t last_group_ = 0;
  Divisor width_;
  Divisor last_width_;
  Divisor group_size_;
};

// The same for a grouped GEMM, whose number of token tiles is known only on the GPU.
class ExpertTileOrder {
 public:
  ExpertTileOrder() = default;
  ExpertTileOrder(int64_t row_tiles, int64_t width, bool pairs)
      : pair_shift_(pairs ? 1 : 0),
        row_tiles_(row_tiles),
        width_(width),
        group_size_((row_tiles >> pair_shift_) * width) {}

  QUANTD_HD uint32_t Tiles(uint32_t token_tiles) const { return token_tiles * row_tiles_; }

  QUANTD_HD TileOrder::Place PlaceOf(uint32_t tile, uint32_t token_tiles) const {
    const uint32_t first = group_size_.Quotient(tile >> pair_shift_) * width_.value();
    const uint32_t in_group = group_size_.Remainder(tile >> pair_shift_);
    // The GPU divides slowly, and only the last group needs it to.
    const uint32_t left = token_tiles - first;
    const bool is_narrow = left < width_.value();
    const uint32_t row = is_narrow ? in_group / left : width_.Quotient(in_group);
    return {row << pair_shift_ | (tile & pair_shift_),
            first + in_group - row * (is_narrow ? left : width_.value())};
  }

 private:
  uint32_t pair_shift_ = 0;
  uint32_t row_tiles_ = 0;
  Divisor width_;
  Divisor group_size_;
};

// The blocks that have steps of a tile.
struct Sharers {
  uint32_t first;
  uint32_t count;
  // Which of its two slots for partial sums the first one uses. The others use their slot 0.
  uint32_t first_slot;

  QUANTD_HD uint32_t Slot(uint32_t index) const {
    return 2 * (first + index) + (index == 0 ? first_slot : 0);
  }
};

struct Schedule {
  // If not, blocks take whole tiles in turn, and only `tiles` and `tile_steps` are set.
  bool stream_k = false;
  uint32_t tiles = 0;
  Divisor tile_steps;
  // The first `longer_blocks` blocks take one step more than the others.
  Divisor short_steps;
  Divisor long_steps;
  uint32_t longer_blocks = 0;

  // If tiles are shared, all their steps together number at least `blocks` and below 2^31.
  static Schedule Of(int64_t tiles, int steps_per_tile, int64_t blocks, bool stream_k) {
    Schedule schedule{stream_k, static_cast<uint32_t>(tiles), Divisor(steps_per_tile)};
    if (!schedule.stream_k) return schedule;
    const int64_t steps = tiles * steps_per_tile;
    schedule.short_steps = Divisor(steps / blocks);
    schedule.long_steps = Divisor(steps / blocks + 1);
    schedule.longer_blocks = steps % blocks;
    return schedule;
  }

  QUANTD_HD uint32_t FirstStep(uint32_t block) const {
    return block * short_steps.value() + (block < longer_blocks ? block : longer_blocks);
  }

  QUANTD_HD uint32_t BlockOf(uint32_t step) const {
    return step < longer_blocks * long_steps.value() ? long_steps.Quotient(step)
                                                     : short_steps.Quotient(step - longer_blocks);
  }

  QUANTD_HD Sharers SharersOf(uint32_t tile) const {
    const uint32_t begin = tile * tile_steps.value();
    const uint32_t first = BlockOf(begin);
    return {first, BlockOf(begin + tile_steps.value() - 1) - first + 1,
            FirstStep(first) < begin ? 1U : 0U};
  }
};

}  // namespace quantd::cuda
