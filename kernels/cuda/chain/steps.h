// The GPU kernels around the GEMMs of a call. Pointers are to memory that the device can reach, and
// each function only enqueues.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/dtype.h"
#include "kernels/cuda/common/launch.h"
#include "kernels/cuda/common/routed_rows.h"
#include "kernels/cuda/common/sieve.h"
#include "ops/nonlinearity.h"
#include "ops/rank_key.h"
#include "ops/strided.h"

namespace quantd::cuda {

// copy.cu

// The two have one shape, with at least one element. Those of `to` may be the narrower integers.
cudaError_t CopyStrided(const Strided& to, const Strided& from, cudaStream_t stream);
// `from` is one row of a wide float type.
cudaError_t WidenRow(float* to, const Strided& from, cudaStream_t stream);

// join.cu

inline constexpr int kMostJoined = 16;

// The products of a layer, each [m, widths[i]], and what it yields, [m, columns].
struct JoinArgs {
  const void* products[kMostJoined] = {};
  int widths[kMostJoined] = {};
  DType dtype = DType::kFloat16;
  Nonlinearity nonlinearity = Nonlinearity::kNone;
  int m = 0;
  int columns = 0;
  void* out = nullptr;
};
cudaError_t Join(const JoinArgs& args, const Launcher& launcher);

// route.cu

// The tiles of one grouped GEMM.
struct TileList {
  int limbs = 1;        // The kernel's rows for each sorted row.
  int tile_tokens = 0;  // The most that a tile may have: a multiple of `width_step`.
  int width_step = 0;   // A power of two. Rounding a tile up to it costs nothing.
  int32_t* count = nullptr;
  ExpertTile* tiles = nullptr;  // With room for MostExpertTiles.
};

// Sorts routes by expert, and cuts each expert's rows into tiles. The order of an expert's rows
// varies from run to run, which changes no result.
struct RouteArgs {
  Routes routes;
  // As in RoutedRows.
  int32_t* count = nullptr;
  int32_t* row_experts = nullptr;
  int32_t* row_tokens = nullptr;
  int32_t* rows = nullptr;  // Of each route.
  TileList lists[kMostRoutedLayers];
};
cudaError_t Route(const RouteArgs& args, const Launcher& launcher);

// The weighted sum of each token's routes.
struct CombineArgs {
  const void* products = nullptr;  // [rows, columns]
  DType dtype = DType::kFloat16;   // Also of y.
  int columns = 0;
  Routes routes;
  const int32_t* rows = nullptr;  // As in RouteArgs. Null if the routes are unsorted.
  Strided expert_weights;         // Without data, all are 1.
  void* y = nullptr;
};
cudaError_t Combine(const CombineArgs& args, const Launcher& launcher);

// top_k.cu

inline constexpr int kMostRanked = 1024;

// One range of the columns of y, which come in order.
struct RankArgs {
  const float* scores = nullptr;  // [m, columns]
  DType dtype = DType::kFloat16;  // Of `values`.
  int m = 0;
  int columns = 0;
  int first_column = 0;
  int k = 0;
  bool has_earlier = false;       // Whether another range came before.
  const uint8_t* mask = nullptr;  // Over all columns of y, as in ChainCall.
  int64_t mask_pitch = 0;         // From one row's to the next.
  RankKey* scratch = nullptr;     // Of RankScratchBytes.
  RankKey* best = nullptr;        // [m, k], from one range to the next.
  Sieve sieve;                    // If any, each range sets it for the next one's GEMM.
  // [m, k] each; null but for the last range.
  void* values = nullptr;
  int64_t* indices = nullptr;
};
// For ranges of at most so many columns. The scratch of a sieve is aligned to 16 bytes.
int64_t RankScratchBytes(int64_t m, int64_t columns);
int64_t SieveBytes(int64_t m, int64_t columns);
Sieve SieveIn(void* scratch, int64_t m, int64_t columns);
cudaError_t Rank(const RankArgs& args, const Launcher& launcher);

// Load the kernels, so that no call waits for that.
cudaError_t LoadJoinKernels();
cudaError_t LoadRankKernels();

}  // namespace quantd::cuda
