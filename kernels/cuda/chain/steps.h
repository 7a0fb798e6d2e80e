// The GPU kernels around the GEMMs of a call. Pointers are to memory that the device can reach, and
// each function only enqueues.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/dtype.h"
#include "kernels/cuda/common/launch.h"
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
  RankKey* scratch = nullptr;  // Of RankScratchBytes.
  RankKey* best = nullptr;     // [m, k], from one range to the next.
  // [m, k] each; null but for the last range.
  void* values = nullptr;
  int64_t* indices = nullptr;
};
int64_t RankScratchBytes(int64_t m, int64_t columns);
cudaError_t Rank(const RankArgs& args, const Launcher& launcher);

// Load the kernels, so that no call waits for that.
cudaError_t LoadJoinKernels();
cudaError_t LoadRankKernels();

}  // namespace quantd::cuda
