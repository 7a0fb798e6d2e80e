// One GEMM on the current GPU. Planning is host code. Enqueuing takes pointers, a workspace and a
// stream; it allocates nothing and waits for nothing, so it can be captured in a graph.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/cuda/common/launch.h"
#include "kernels/cuda/common/routed_rows.h"
#include "kernels/cuda/weight.h"
#include "ops/gemm_call.h"
#include "ops/nonlinearity.h"

namespace quantd::cuda {

inline constexpr int64_t kTensorAlignment = 16;

// Row-major, aligned to kTensorAlignment, and apart. A null bias is the weight's.
struct GemmPointers {
  const void* x = nullptr;
  const float* bias = nullptr;
  void* y = nullptr;
  RoutedRows routed;  // For a weight with experts. y then has a row for each route.
  Sieve sieve;
};

// Launches that may run at once must not share either.
struct Workspace {
  void* scratch = nullptr;  // Aligned to kBlockAlignment. Its contents do not matter.
  // For stream-K: GpuCaps::counter_bytes of zeros. A launch leaves them zero again.
  uint32_t* counters = nullptr;
};

// What stands around a GEMM.
struct GemmSetting {
  Nonlinearity next = Nonlinearity::kNone;  // The kernel applies it if it can.
  int routes = 0;                           // Of each token, if the weight has experts.
  bool gathers = false;                     // Whether x must be copied into the order of routes.
  int last_variant = 0;                     // As in Routing.
  std::optional<TilePlan> plan;             // One of the candidates, in the place of the best.
};

struct GemmLaunch {
  // False if the kernel takes x as it came.
  bool prepares() const { return operands || token_scales; }
  // Those that `plan` is for.
  int kernel_rows() const { return limbs > 0 ? limbs * pass_tokens : m; }
  // Whether y has been through GemmSetting::next.
  bool applies_next() const { return rectifies || gate; }

  GemmParams params;
  int m = 0;  // With experts, the routes of all tokens.
  bool rectifies = false;
  SigmoidGate gate;
  Routing routing;  // With experts.
  const Kernel* kernel = nullptr;
  TilePlan plan;  // Of a tiled kernel, as is its variant. Any has its tile_tokens.
  const TileKernel* variant = nullptr;
  const Fp4Kernel* fp4_kernel = nullptr;
  bool quantizes_x = false;  // Whether the kernel does, so that Enqueue need not prepare it.
  bool has_pdl = false;      // Whether the GPU has.

  // As in Operands and ActivationArgs.
  DType operand_type = DType::kFloat16;
  int operand_columns = 0;
  Part operands, block_scales, span_scales, token_scales, tensor_largest;
  Part sums;  // Partial ones of a tiled mainloop, or those for the second pass of an FP4 kernel.

  // As in limbs.h; 0 if x is not split. The kernel then runs in passes over so many tokens each.
  int limbs = 0;
  int pass_tokens = 0;
  Part least_sure_sums;

  int64_t scratch_bytes = 0;
};

// For `m` > 0 tokens. The N of `params` is not read, so `weight` may be a range of rows.
absl::StatusOr<GemmLaunch> PlanLaunch(const GpuCaps& caps, const PackedWeight& weight,
                                      const GemmParams& params, int64_t m,
                                      const GemmSetting& setting = {});

// Whether the weight's kernel takes RoutedRows::unsorted for such a call.
bool TakesUnsortedRoutes(const PackedWeight& weight, const GemmParams& params);

// At most the scratch of such a launch, without the partial sums of stream-K.
int64_t MostScratchBytes(const GpuCaps& caps, const Quantized& matrix, const GemmParams& params,
                         int64_t m);

// `weight` is the one that was planned for, or another copy of its matrix. Under Pdl::kAll the
// weight and the bias may be read while the kernel ahead still runs, so that must not write them.
absl::Status Enqueue(const GemmLaunch& launch, const PackedWeight& weight,
                     const GemmPointers& pointers, Workspace workspace, Pdl pdl,
                     cudaStream_t stream);

// The work of Enqueue in two halves, for benchmarks.
absl::Status EnqueuePrepare(const GemmLaunch& launch, const PackedWeight& weight,
                            const GemmPointers& pointers, Workspace workspace, Pdl pdl,
                            cudaStream_t stream);
absl::Status EnqueueMultiply(const GemmLaunch& launch, const PackedWeight& weight,
                             const GemmPointers& pointers, Workspace workspace, bool pdl,
                             cudaStream_t stream);

}  // namespace quantd::cuda
