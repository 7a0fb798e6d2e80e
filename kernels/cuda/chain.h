// The kernels of a chain, on the terms of gemm.h.

#pragma once

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "kernels/cuda/gemm.h"
#include "ops/chain_call.h"
#include "ops/strided.h"

namespace quantd::cuda {

// One for each product of a chain.
using ChainWeights = std::span<const PackedWeight* const>;

// The addresses of a call's tensors, as in GemmPointers; null for those that it lacks.
struct ChainPointers {
  const void* x = nullptr;
  absl::InlinedVector<const float*, 1> biases;  // The call's own, one for each product.
  void* y = nullptr;
  int64_t* indices = nullptr;
  // [m, routes], with aligned elements. Ids are int32 or int64, and weights of a wide float type.
  // An id that is neither -1 nor an expert's makes its row NaN.
  Strided expert_ids;
  Strided expert_weights;
  const uint8_t* mask = nullptr;  // As in ChainCall. It need not be aligned.
};

struct ChainLaunch {
  const Kernel& last_kernel() const { return *gemms.back().kernel; }

  // One for each product. Top-k has one for each size of its pieces, which are in `piece_rows`.
  absl::InlinedVector<GemmLaunch, 1> gemms;
  absl::InlinedVector<int64_t, 2> piece_rows;
  int m = 0;
  bool sorts_routes = false;
  Part gemm_scratch;
  Part outputs[2];  // Of the layers, in turn. Without routes, the last has y instead.
  Part products;    // Of a layer, until they are joined.
  Part scores, best, rank_scratch, sieve;
  // As in RouteArgs. `counts` has that of the rows, and then those of each layer's tiles.
  Part counts, row_experts, row_tokens, route_rows, tiles[kMostRoutedLayers];
  int64_t scratch_bytes = 0;
};

// For `m` > 0 rows. `plans` are as in GemmSetting, for the first products.
absl::StatusOr<ChainLaunch> PlanChain(const GpuCaps& caps, ChainWeights weights,
                                      const ChainParams& params, int64_t m,
                                      std::span<const TilePlan> plans = {});

// At most what a chain with routes needs for sorting them.
int64_t MostRoutingBytes(const ChainParams& params, int64_t m);

// `weights` and `params` are those that were planned for. `proceed` is called before each GEMM with
// its multiply-adds, and ends the chain if it fails.
absl::Status Enqueue(const ChainLaunch& launch, ChainWeights weights, const ChainParams& params,
                     const ChainPointers& pointers, Workspace workspace, Pdl pdl,
                     cudaStream_t stream, absl::FunctionRef<absl::Status(double)> proceed);

}  // namespace quantd::cuda
