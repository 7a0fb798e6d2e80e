// Sums on their way from the tensor cores to Y.
//
// They keep the arrangement that the instruction gave them until the very end, so that every access
// on the way is 16 bytes a lane and contiguous across the warp.

#pragma once

#include <type_traits>

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/plan/tiling.h"

namespace quantd::cuda {

// The first of the two tokens that a lane has of a group of 8.
__device__ inline int LaneToken(int group) { return group * kMmaTokens + 2 * (threadIdx.x % 4); }

// A lane's part of the result of one instruction: value[2 * row + token].
template <typename Sum>
struct alignas(16) StripSums {
  Sum value[4];
};

// A lane's part of one panel by one group of tokens: consecutive rows, for two tokens.
template <typename Sum, int kStrips>
struct Cell {
  using Strip = StripSums<Sum>;
  Strip strips[kStrips];

  // This lane's part of the `index`-th of the warp's cells in `memory`, each of them [strip][lane].
  __device__ static Strip* At(void* memory, uint32_t index) {
    return static_cast<Strip*>(memory) + index * 32 * kStrips + threadIdx.x % 32;
  }
  __device__ static Cell Load(const Strip* from) {
    Cell cell;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) cell.strips[strip] = from[32 * strip];
    return cell;
  }
  __device__ void Store(Strip* to) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) to[32 * strip] = strips[strip];
  }
  __device__ void operator+=(const Cell& other) {
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i)
      strips[i / 4].value[i % 4] += other.strips[i / 4].value[i % 4];
  }

  // Adds up the `cell`-th cell of a shared tile, first block to last. This is all latency, so it
  // starts several loads before it adds any. Zeros unless this lane `has_tokens`.
  template <int kAtOnce>
  __device__ static Cell AddSharers(const TileArgs& args, const Sharers& sharers, int cell,
                                    bool has_tokens) {
    Cell sum{};
#pragma unroll 1
    for (uint32_t first = 0; first < sharers.count; first += kAtOnce) {
      Cell parts[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= sharers.count || !has_tokens) continue;
        parts[i] = Load(At(args.partial_sums, sharers.Slot(first + i) * args.tile_cells + cell));
      }
#pragma unroll
      for (const Cell& part : parts) sum += part;
    }
    return sum;
  }

  static constexpr int kRows = 2 * kStrips;

  // The whole warp calls these. `token` is this lane's first. Tokens and rows beyond Y are dropped.
  __device__ void Write(const TileArgs& args, const Epilogue& epilogue, int panel,
                        int token) const {
    Write(args, {epilogue, static_cast<int>(panel * 8 + threadIdx.x % 32 / 4) * kRows}, token);
  }
  __device__ void Write(const TileArgs& args, const RowWriter<kRows>& writer, int token) const {
    const Epilogue& epilogue = writer.epilogue();
    Cell cell = *this;
    int end = epilogue.m;
    if constexpr (std::is_same_v<Sum, float>) {
      if (epilogue.limb_shift > 0) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          float* pair = &cell.strips[row / 2].value[2 * (row % 2)];
          pair[0] = AddLimbs(epilogue, pair[0], pair[1]);
        }
        end = min(end, (token >> epilogue.limb_shift << epilogue.limb_shift) + 1);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (token + i >= end) break;
      float sums[kRows];
      cell.OfToken(args, i, sums);
      writer.Write(token + i, sums);
    }
  }

  // Those of this lane's `index`-th token.
  __device__ void OfToken(const TileArgs& args, int index, float (&sums)[kRows]) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row] = static_cast<float>(strips[row / 2].value[2 * (row % 2) + index]) * args.sum_scale;
    }
  }
};

// A warp's share of its worker's sums.
template <typename Sum, int kStrips, int kTokens>
struct WarpSums {
  Cell<Sum, kStrips> cells[kTokens / kMmaTokens];
};

}  // namespace quantd::cuda
