// How long a plan should take. Only the ranking matters, so one GPU's constants serve for all.

#pragma once

#include <initializer_list>

#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {

double EstimateMicroseconds(const SlabMatrix& w, int64_t m, const TilePlan& plan,
                            const GpuLimits& limits);

double EstimateMicroseconds(const SlabMatrix& w, const Routing& routing, const TilePlan& plan,
                            const GpuLimits& limits);

// The tiles of a call, on average.
struct TileLoad {
  double tiles;
  double tokens;        // Of a tile.
  double width;         // Of the loop that it takes.
  double memory_bytes;  // Of the whole call.
};

// The constants of the warpgroup mainloop, in microseconds unless they are ratios.
struct WgmmaCosts {
  // A worker's step. A product is one fragment by one token.
  double per_product;
  double per_sparse_product;
  double per_decode_instruction;
  double per_totalled_token;
  double per_scaled_token;
  double per_worker_step;
  double lone_worker;  // How much slower it issues than a full scheduler.
  // With shared weights: a turn of kWorkerTokens, and the least that a worker needs for one.
  double per_turn;
  double lone_turn;
  // A block's step.
  double per_shared_byte;
  double per_fetched_byte;
  double per_box;
  double shallow_ring;
  // The whole GPU, which lowers its clock when all tensor cores are busy.
  double per_l2_byte;
  double memory_over_peak;  // The time of its traffic over that at the peak rate.
  double per_product_at_power_limit;
  double per_l2_byte_at_power_limit;
  // Around the loop.
  double launch;
  double per_segment;
  double per_stored_sum;
  double per_staged_sum;
  double per_unswapped_sum;
  double per_exchange;
  double per_exchanged_sum;
  double per_remote_sum;
  double splitting_cluster;
  double per_split;
  double sharing_pair;
  double finish_in_place;
  double per_sum_in_place;
  double finish_apart;
  double per_sum_apart;
};

// The same for the warp mainloop.
struct WarpCosts {
  // What a quarter of the multiprocessor spends on a slab. An MMA is 16 rows by 8 tokens.
  double per_mma;
  double per_sparse_mma;
  double per_decode_instruction;
  double per_copied_byte;
  // The share that is added for stalls which no other warp, or no other block, fills.
  double lone_warp;
  double lone_block;

  double memory_over_peak;  // As in WgmmaCosts.
  double memory_latency;
  // Until a multiprocessor's first stages have landed. Later stages are in their way.
  double per_first_byte;
  double per_later_stage;

  double per_segment;
  double per_exchange;
  double per_finished_byte;
  double finish_in_place;
  double per_byte_in_place;
  double finish_apart;
  double per_byte_apart;
};

struct Costs {
  WarpCosts warp;
  WgmmaCosts wgmma;
};
// The fitted ones, unless `limits` has others.
const Costs& CostsOf(const GpuLimits& limits);

// The estimates of each mainloop, and what the two have in common.
double EstimateWarps(const SlabMatrix& w, int64_t m, const TilePlan& plan, const GpuLimits& limits);
double EstimateWarpgroups(const SlabMatrix& w, const TileLoad& load, const TilePlan& plan,
                          int tile_steps, const GpuLimits& limits);

struct BlockWork {
  double steps;
  double segments;
  double sharers;  // Of a tile, if it is shared.
};
BlockWork BusiestBlock(const TilePlan& plan, int64_t tiles, int tile_steps);

// For a word of eight weights, as the decoders count them.
int DecodeInstructions(const SlabMatrix& w);

// Work that overlaps takes a little longer than its longest part; less so for a high `power`.
// That is a power of two.
double Overlapped(int power, std::initializer_list<double> parts);

}  // namespace quantd::cuda
