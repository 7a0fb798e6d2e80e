#include "kernels/cuda/gemm.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/status.h"
#include "kernels/cuda/common/status.h"
#include "kernels/cuda/gemm/limbs.h"
#include "kernels/cuda/gemm/plain.h"
#include "kernels/cuda/gemm/tile_launch.h"
#include "kernels/cuda/gemm/variants.h"
#include "kernels/cuda/layout/fp4_operands.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

int64_t SpanScaleBytes(int64_t m, int64_t k) {
  return SpanScaleIndex(0, CeilDiv(k, kFp8BlockSize), m) * kFloatBytes;
}

int64_t BlockScaleBytes(int64_t m, int64_t columns) {
  return SwizzledScaleBytes(m, columns / kNvfp4GroupSize);
}

int64_t Fp4SumBytes(int64_t m, int64_t n, DType out_dtype) {
  return Fp4CanStore(n, out_dtype) ? 0 : m * Fp4PaddedN(n) * kFloatBytes;
}

absl::Status NotBuilt(const Kernel& kernel) {
  return absl::UnimplementedError(absl::StrCat("this build has no ", kernel.name, " for this GPU"));
}

void PlanLimbs(const PackedWeight& weight, GemmLaunch& launch, BlockLayout& scratch) {
  const int64_t m = launch.m;
  // Few tokens must keep their bits, so their limbs stay within kMostInvariantTokens rows.
  const bool is_small = m <= kMostInvariantTokens && weight.slabs.experts == 0;
  const int64_t passes = is_small ? CeilDiv(m * launch.limbs, kMostInvariantTokens) : 1;
  launch.pass_tokens = static_cast<int>(CeilDiv(m, passes));
  launch.operand_columns = RoundUp(weight.columns, 16);
  launch.operands =
      scratch.Add(m * launch.limbs * launch.operand_columns * SizeOf(launch.operand_type));
  launch.token_scales = scratch.Add(PaddedTokens(m * launch.limbs) * kFloatBytes);
  launch.least_sure_sums = scratch.Add(m * kFloatBytes);
}

void PlanOperands(const PackedWeight& weight, bool gathers, GemmLaunch& launch,
                  BlockLayout& scratch) {
  const Kernel& kernel = *launch.kernel;
  const ActivationRule& rule = launch.params.activations;
  const int64_t m = launch.m;
  const auto k = static_cast<int>(launch.params.k);
  const SlabMatrix& w = weight.slabs;
  launch.operand_type = OperandType(kernel, w.scheme.preset, w.float_type, rule.source);
  launch.limbs = LimbRows(kernel, w.scheme.preset, w.float_type, rule.source);
  if (launch.limbs > 0) return PlanLimbs(weight, launch, scratch);
  launch.operand_columns = k;
  if (rule.scaling == InputScaling::kPerBlock && kernel.scales_sums) {
    launch.span_scales = scratch.Add(SpanScaleBytes(m, k));
  } else if (rule.scaling == InputScaling::kPerBlock) {
    launch.operand_type = DType::kFloat32;
  }
  if (launch.params.marks_nonfinite_rows) {
    launch.token_scales = scratch.Add(PaddedTokens(m) * kFloatBytes);
  }
  if (rule.scaling == InputScaling::kPerTensor) {
    launch.tensor_largest = scratch.Add(kLargestParts * kFloatBytes);
  }

  const bool aligned =
      kernel.mainloop == Mainloop::kPlain || k * SizeOf(launch.operand_type) % 16 == 0;
  if (rule.type == ActivationType::kFloat && weight.order == nullptr && aligned && !gathers) {
    return;
  }
  if (kernel.mainloop == Mainloop::kFp4) {
    launch.operand_columns = static_cast<int>(Fp4PaddedK(k));
    launch.block_scales = scratch.Add(BlockScaleBytes(m, launch.operand_columns));
    launch.operands = scratch.Add(m * launch.operand_columns / 2);
  } else {
    launch.operand_columns = RoundUp(weight.columns, 16);
    launch.operands = scratch.Add(m * launch.operand_columns * SizeOf(launch.operand_type));
  }
}

// The other nonlinearities are too much code to unroll into every kernel's epilogue. Limbs want a
// second look at y as it is.
void PlanNext(const SlabMatrix& w, Nonlinearity next, GemmLaunch& launch) {
  if (launch.limbs > 0) return;
  launch.rectifies = next == Nonlinearity::kRelu;
  if (w.experts == 0 || launch.kernel->mainloop != Mainloop::kWarpgroup ||
      SizeOf(launch.params.out_dtype) != 2 || w.n % (int64_t{2} * w.layout.rows()) != 0) {
    return;
  }
  if (next == Nonlinearity::kGatedSilu) launch.gate = {.slope = 1, .limit = INFINITY};
  if (next == Nonlinearity::kClampedSwiglu) launch.gate = {kClampedSlope, kClampedLimit, 1};
}

// Without data if x needs no rewriting.
Operands OperandsIn(const GemmLaunch& launch, void* scratch) {
  return {launch.operands.In(scratch), launch.operand_type, launch.operand_columns,
          launch.block_scales.In<uint8_t>(scratch), launch.span_scales.In<float>(scratch)};
}

ActivationArgs ActivationsOf(const GemmLaunch& launch, const PackedWeight& weight,
                             const GemmPointers& pointers, void* scratch) {
  RoutedRows routed = pointers.routed;
  // Those make other operands for each expert.
  if (weight.order != nullptr || launch.limbs > 0) routed.of_routes = nullptr;
  return {.x = pointers.x,
          .m = launch.m,
          .k = static_cast<int>(launch.params.k),
          .rule = launch.params.activations,
          .order = weight.order,
          .ordered_columns = weight.columns,
          .routed = routed,
          .operands = launch.operands ? OperandsIn(launch, scratch) : Operands(),
          .token_scales = launch.token_scales.In<float>(scratch),
          .tensor_largest = launch.tensor_largest.In<uint32_t>(scratch)};
}

LimbArgs LimbsOf(const GemmLaunch& launch, const PackedWeight& weight, const GemmPointers& pointers,
                 void* scratch) {
  constexpr float kSafeOperand = 0x1p80F;  // Times any K and any float16, it is finite.
  return {launch.limbs,
          launch.params.marks_nonfinite_rows,
          weight.largest_operand,
          weight.largest_operand > kSafeOperand || weight.channel_scales != nullptr,
          launch.least_sure_sums.In<float>(scratch),
          pointers.sieve.bounds};
}

// All passes have one plan, so the last may go over some tokens again.
absl::Status MultiplyLimbs(const GemmLaunch& launch, const PackedWeight& weight,
                           const GemmPointers& pointers, Epilogue epilogue, Workspace workspace,
                           Launcher launcher) {
  const ActivationArgs args = ActivationsOf(launch, weight, pointers, workspace.scratch);
  for (int next = 0; next < launch.m; next += launch.pass_tokens) {
    const int64_t first = std::min(next, launch.m - launch.pass_tokens);
    Operands rows = args.operands;
    rows.data = static_cast<uint16_t*>(rows.data) + first * launch.limbs * rows.columns;
    Epilogue pass = epilogue;
    pass.y = static_cast<std::byte*>(pass.y) + first * pass.n * SizeOf(pass.dtype);
    pass.m = launch.kernel_rows();
    pass.token_scales += first * launch.limbs;
    pass.sieve = epilogue.sieve.From(first);
    pass.limb_shift = std::countr_zero(static_cast<unsigned>(launch.limbs));
    pass.unboost = rows.dtype == DType::kFloat16 ? 1 / kFloat16Boost : 1;
    ABSL_RETURN_IF_ERROR(
        LaunchTiles({*launch.variant, launch.plan, weight.slabs, rows, pointers.routed, pass,
                     launch.sums.In<float>(workspace.scratch), workspace.counters, launcher.pdl},
                    launcher.stream));
  }
  epilogue.token_scales = nullptr;
  return ToStatus(RepairLimbSums(args, LimbsOf(launch, weight, pointers, workspace.scratch),
                                 weight.slabs, epilogue, launcher),
                  "checking the sums of limbs");
}

// With `sums`, the kernel stores those as they are, and a second pass applies the epilogue.
cudaError_t LaunchFp4(const Fp4Kernel& kernel, const PackedWeight& weight, const Operands& x,
                      const Epilogue& epilogue, float* sums, cudaStream_t stream) {
  const Epilogue only_sums{.y = sums,
                           .dtype = DType::kFloat32,
                           .m = epilogue.m,
                           .n = static_cast<int>(Fp4PaddedN(epilogue.n))};
  const Fp4Problem problem{.epilogue = sums != nullptr ? only_sums : epilogue,
                           .k = x.columns,
                           .x_codes = x.data,
                           .x_scales = x.block_scales,
                           .w_codes = weight.fp4_codes,
                           .w_scales = weight.fp4_scales};
  const cudaError_t error =
      kernel.VariantFor(epilogue.m, problem.epilogue.dtype).launch(problem, stream);
  if (error != cudaSuccess || sums == nullptr) return error;
  return FinishSums(sums, only_sums.n, epilogue, stream);
}

// The warp mainloop keeps such a token behind its ring, if all blocks then still run at once.
bool HoldsLoneToken(const GemmLaunch& launch, const SlabMatrix& w, const GpuLimits& limits) {
  const TilePlan& plan = launch.plan;
  if (plan.mainloop != Mainloop::kWarp) return plan.has_lone_token();
  if (launch.m != 1 || plan.tile_tokens != kLoneTokenWidth ||
      w.scheme.sparsity != Sparsity::kDense) {
    return false;
  }
  TileGeometry geometry = GeometryOf(w, 1, plan);
  geometry.shared_bytes += LoneTokenBytes(w);
  return int64_t{ResidentBlocks(plan, geometry, limits)} * limits.multiprocessors >= plan.blocks;
}

// The variant for a lone token has code for the usual rules. Every block quantizes all of x, so a
// long row with one scale is better left to a kernel of its own.
bool QuantizesX(const GemmLaunch& launch, const PackedWeight& weight, const GpuLimits& limits) {
  constexpr int64_t kMostInputs = 8192;
  const ActivationRule& rule = launch.params.activations;
  return HoldsLoneToken(launch, weight.slabs, limits) && SizeOf(launch.operand_type) == 1 &&
         SizeOf(rule.source) == 2 && weight.order == nullptr && launch.params.k % 8 == 0 &&
         (launch.kernel->scales_sums ? rule.scaling == InputScaling::kPerBlock
                                     : !rule.by_spans() && launch.params.k <= kMostInputs);
}

absl::Status Multiply(const GemmLaunch& launch, const PackedWeight& weight,
                      const GemmPointers& pointers, Workspace workspace, bool is_prepared, bool pdl,
                      cudaStream_t stream) {
  Operands x = OperandsIn(launch, workspace.scratch);
  if (!launch.operands) x.data = const_cast<void*>(pointers.x);
  if (!is_prepared) {
    x.data = const_cast<void*>(pointers.x);
    x.dtype = launch.params.activations.source;
    x.columns = static_cast<int>(launch.params.k);
  }
  RoutedRows routed = pointers.routed;
  routed.gathers &= !launch.operands;
  const Epilogue epilogue{.y = pointers.y,
                          .dtype = launch.params.out_dtype,
                          .m = launch.m,
                          .n = static_cast<int>(weight.slabs.n),
                          .channel_scales = weight.channel_scales,
                          .token_scales = launch.token_scales.In<float>(workspace.scratch),
                          .alpha = launch.params.alpha,
                          .bias = pointers.bias != nullptr ? pointers.bias : weight.bias,
                          .rectifies = launch.rectifies,
                          .gate = launch.gate,
                          .sieve = pointers.sieve};
  if (launch.limbs > 0) {
    return MultiplyLimbs(launch, weight, pointers, epilogue, workspace,
                         {stream, pdl && launch.has_pdl});
  }
  auto* sums = launch.sums.In<float>(workspace.scratch);
  switch (launch.kernel->mainloop) {
    case Mainloop::kWarp:
    case Mainloop::kWarpgroup:
      return LaunchTiles(
          {*launch.variant, launch.plan, weight.slabs, x, routed, epilogue, sums,
           workspace.counters, pdl, is_prepared ? ActivationRule() : launch.params.activations},
          stream);
    case Mainloop::kFp4:
      return ToStatus(LaunchFp4(*launch.fp4_kernel, weight, x, epilogue, sums, stream),
                      "multiplying");
    case Mainloop::kPlain:
      break;
  }
  return ToStatus(PlainGemm(weight.slabs, x, routed, epilogue, stream), "multiplying");
}

}  // namespace

absl::StatusOr<GemmLaunch> PlanLaunch(const GpuCaps& caps, const PackedWeight& weight,
                                      const GemmParams& params, int64_t m,
                                      const GemmSetting& setting) {
  const SlabMatrix& w = weight.slabs;
  const Kernel& kernel = *weight.kernel;
  GemmLaunch launch{.params = params,
                    .m = static_cast<int>(m * std::max(setting.routes, 1)),
                    .kernel = &kernel,
                    .fp4_kernel = caps.fp4_kernel,
                    .has_pdl = caps.compute_capability >= 90};
  // One row is the whole tensor, and its own scale needs no pass over x beforehand.
  InputScaling& scaling = launch.params.activations.scaling;
  if (launch.m == 1 && scaling == InputScaling::kPerTensor) scaling = InputScaling::kPerToken;
  BlockLayout scratch;
  PlanOperands(weight, setting.gathers, launch, scratch);
  PlanNext(w, setting.next, launch);
  launch.routing = {m, setting.routes, std::max(launch.limbs, 1), static_cast<bool>(launch.gate),
                    setting.last_variant};
  if (m * std::max(setting.routes, 1) * launch.routing.limbs > kMaxRows) {
    return InvalidArgument("x has ", m,
                           " rows, which in this type and with these routes make over ", kMaxRows,
                           "; split it");
  }
  launch.plan.tile_tokens = kPlainTileTokens;
  if (kernel.is_tiled()) {
    launch.plan = setting.plan    ? *setting.plan
                  : w.experts > 0 ? caps.PlanFor(kernel, w, launch.routing)
                                  : caps.PlanFor(kernel, w, launch.kernel_rows());
    launch.variant = FindVariant(w, weight.decoding, launch.operand_type, launch.plan);
    if (launch.variant == nullptr) return NotBuilt(kernel);
    launch.quantizes_x = QuantizesX(launch, weight, caps.limits);
    launch.sums = scratch.Add(GeometryOf(w, launch.kernel_rows(), launch.plan).partial_sum_bytes);
  } else if (kernel.mainloop == Mainloop::kFp4) {
    if (launch.fp4_kernel == nullptr) return NotBuilt(kernel);
    launch.sums = scratch.Add(Fp4SumBytes(m, w.n, params.out_dtype));
  }
  launch.scratch_bytes = scratch.size_bytes();
  return launch;
}

bool TakesUnsortedRoutes(const PackedWeight& weight, const GemmParams& params) {
  const SlabMatrix& w = weight.slabs;
  return weight.kernel->mainloop == Mainloop::kWarpgroup && weight.order == nullptr &&
         LimbRows(*weight.kernel, w.scheme.preset, w.float_type, params.activations.source) == 0;
}

int64_t MostScratchBytes(const GpuCaps& caps, const Quantized& matrix, const GemmParams& params,
                         int64_t m) {
  constexpr int kParts = 6;
  // Act-order pads each group.
  const int64_t padding = matrix.g_idx ? GroupCount(matrix.scheme, matrix.k) * 128 : 0;
  const int64_t columns = RoundUp(matrix.k + padding, 128);
  const bool per_block = params.activations.scaling == InputScaling::kPerBlock;
  int64_t bytes = m * columns * std::max(SizeOf(params.activations.source), per_block ? 4 : 2) +
                  (PaddedTokens(m) + m + kLargestParts) * kFloatBytes + kParts * kBlockAlignment;
  if (per_block) bytes += SpanScaleBytes(m, matrix.k);
  // GpuCaps::KernelFor would read all the scales. A kernel that it finds takes no more limbs than
  // this one, or else a single limb, which fits in the bytes above.
  const Kernel& kernel = ChooseKernel(matrix.scheme, matrix.float_type(), caps.kernel_capability,
                                      caps.disabled_kernels);
  if (const int limbs =
          LimbRows(kernel, matrix.scheme.preset, matrix.float_type(), params.activations.source)) {
    bytes += m * limbs * (columns * 2 + kFloatBytes);
  }
  if (caps.fp4_kernel != nullptr && matrix.scheme.preset == Preset::kNvfp4) {
    bytes += BlockScaleBytes(m, columns) + Fp4SumBytes(m, matrix.n, params.out_dtype);
  }
  return bytes;
}

absl::Status EnqueuePrepare(const GemmLaunch& launch, const PackedWeight& weight,
                            const GemmPointers& pointers, Workspace workspace, Pdl pdl,
                            cudaStream_t stream) {
  if (!launch.prepares()) return absl::OkStatus();
  const ActivationArgs args = ActivationsOf(launch, weight, pointers, workspace.scratch);
  if (launch.limbs > 0) {
    return ToStatus(SplitIntoLimbs(args, LimbsOf(launch, weight, pointers, workspace.scratch),
                                   {stream, launch.has_pdl && pdl == Pdl::kAll}),
                    "splitting x");
  }
  if (launch.block_scales) {
    ABSL_RETURN_IF_ERROR(
        ToStatus(cudaMemsetAsync(args.operands.block_scales, 0,
                                 BlockScaleBytes(launch.m, launch.operand_columns), stream),
                 "clearing memory"));
  }
  return ToStatus(PrepareActivations(args, launch.has_pdl ? pdl : Pdl::kNone, stream),
                  "preparing x");
}

absl::Status EnqueueMultiply(const GemmLaunch& launch, const PackedWeight& weight,
                             const GemmPointers& pointers, Workspace workspace, bool pdl,
                             cudaStream_t stream) {
  return Multiply(launch, weight, pointers, workspace, /*is_prepared=*/true, pdl, stream);
}

absl::Status Enqueue(const GemmLaunch& launch, const PackedWeight& weight,
                     const GemmPointers& pointers, Workspace workspace, Pdl pdl,
                     cudaStream_t stream) {
  if (launch.prepares() && !launch.quantizes_x) {
    ABSL_RETURN_IF_ERROR(EnqueuePrepare(launch, weight, pointers, workspace, pdl, stream));
    pdl = After(pdl);
  }
  return Multiply(launch, weight, pointers, workspace, !launch.quantizes_x, pdl == Pdl::kAll,
                  stream);
}

}  // namespace quantd::cuda
