#include "kernels/cuda/gemm.h"

#include <algorithm>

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

absl::Status NotBuilt(const Kernel& kernel) {
  return absl::UnimplementedError(absl::StrCat("this build has no ", kernel.name, " for this GPU"));
}

// A pass has as many whole tiles as leave their sums in L2, but one at least, if memory allows. Few
// tokens must keep their bits, so their limbs stay within kMostInvariantTokens rows.
int64_t MostPassTokens(int64_t m, int64_t n, int limbs) {
  constexpr int64_t kSumsInL2 = (int64_t{16} << 20) / kFloatBytes;
  constexpr int64_t kMostSums = (int64_t{256} << 20) / kFloatBytes;
  const int64_t tiles = std::max<int64_t>(kSumsInL2 / n / kMostWgmmaTokens, 1);
  const int64_t rows =
      m <= kMostInvariantTokens ? 0 : std::min(tiles * kMostWgmmaTokens, kMostSums / n);
  return std::min(std::max<int64_t>(rows, kMostInvariantTokens) / limbs, m);
}

void PlanLimbs(const PackedWeight& weight, GemmLaunch& launch, BlockLayout& scratch) {
  const int64_t m = launch.m;
  const int64_t passes = CeilDiv(m, MostPassTokens(m, weight.slabs.n, launch.limbs));
  launch.pass_tokens = static_cast<int>(CeilDiv(m, passes));
  launch.operand_columns = RoundUp(weight.columns, 16);
  launch.operands =
      scratch.Add(m * launch.limbs * launch.operand_columns * SizeOf(launch.operand_type));
  launch.limb_scales = scratch.Add(m * int64_t{sizeof(LimbScale)});
  launch.limb_sums = scratch.Add(launch.kernel_rows() * weight.slabs.n * kFloatBytes);
}

void PlanOperands(const PackedWeight& weight, GemmLaunch& launch, BlockLayout& scratch) {
  const Kernel& kernel = *launch.kernel;
  const ActivationRule& rule = launch.params.activations;
  const int64_t m = launch.m;
  const auto k = static_cast<int>(launch.params.k);
  const SlabMatrix& w = weight.slabs;
  launch.operand_type = OperandType(kernel, w.scheme.preset, w.float_type, rule.source);
  launch.limbs = LimbCount(kernel, w.scheme.preset, w.float_type, rule.source);
  if (launch.limbs > 0) return PlanLimbs(weight, launch, scratch);
  launch.operand_columns = k;
  if (rule.scaling == InputScaling::kPerBlock && kernel.scales_sums) {
    launch.span_scales = scratch.Add(SpanScaleBytes(m, k));
  } else if (rule.scaling == InputScaling::kPerBlock) {
    launch.operand_type = DType::kFloat32;
  }
  if (launch.params.marks_nonfinite_rows) {
    launch.token_scales = scratch.Add(RoundUp(m, kTokenScalePadding) * kFloatBytes);
  }
  if (rule.scaling == InputScaling::kPerTensor) {
    launch.tensor_largest = scratch.Add(kLargestParts * kFloatBytes);
  }

  const bool aligned =
      kernel.mainloop == Mainloop::kPlain || k * SizeOf(launch.operand_type) % 16 == 0;
  if (rule.type == ActivationType::kFloat && weight.order == nullptr && aligned) return;
  if (kernel.mainloop == Mainloop::kFp4) {
    launch.operand_columns = static_cast<int>(Fp4PaddedK(k));
    launch.block_scales = scratch.Add(BlockScaleBytes(m, launch.operand_columns));
    launch.operands = scratch.Add(m * launch.operand_columns / 2);
  } else {
    launch.operand_columns = RoundUp(weight.columns, 16);
    launch.operands = scratch.Add(m * launch.operand_columns * SizeOf(launch.operand_type));
  }
}

// Without data if x needs no rewriting.
Operands OperandsIn(const GemmLaunch& launch, void* scratch) {
  return {launch.operands.In(scratch), launch.operand_type, launch.operand_columns,
          launch.block_scales.In<uint8_t>(scratch), launch.span_scales.In<float>(scratch)};
}

ActivationArgs ActivationsOf(const GemmLaunch& launch, const PackedWeight& weight, const void* x,
                             void* scratch) {
  return {.x = x,
          .m = launch.m,
          .k = static_cast<int>(launch.params.k),
          .rule = launch.params.activations,
          .order = weight.order,
          .ordered_columns = weight.columns,
          .operands = launch.operands ? OperandsIn(launch, scratch) : Operands(),
          .token_scales = launch.token_scales.In<float>(scratch),
          .tensor_largest = launch.tensor_largest.In<uint32_t>(scratch)};
}

LimbArgs LimbsOf(const GemmLaunch& launch, const PackedWeight& weight, void* scratch) {
  return {launch.limbs, launch.params.marks_nonfinite_rows, weight.largest_operand,
          launch.limb_scales.In<LimbScale>(scratch)};
}

// All passes have one plan, so the last may go over some tokens again.
absl::Status MultiplyLimbs(const GemmLaunch& launch, const PackedWeight& weight, const void* x,
                           const Epilogue& epilogue, Workspace workspace, Launcher launcher) {
  const ActivationArgs args = ActivationsOf(launch, weight, x, workspace.scratch);
  const LimbArgs limbs = LimbsOf(launch, weight, workspace.scratch);
  auto* sums = launch.limb_sums.In<float>(workspace.scratch);
  const Epilogue to_sums{
      .y = sums, .dtype = DType::kFloat32, .m = launch.kernel_rows(), .n = epilogue.n};
  for (int next = 0; next < launch.m; next += launch.pass_tokens) {
    const int first = std::min(next, launch.m - launch.pass_tokens);
    Operands rows = args.operands;
    rows.data = static_cast<uint16_t*>(rows.data) + int64_t{first} * launch.limbs * rows.columns;
    ABSL_RETURN_IF_ERROR(
        LaunchTiles({*launch.variant, launch.plan, weight.slabs, rows, to_sums,
                     launch.sums.In<float>(workspace.scratch), workspace.counters, launcher.pdl},
                    launcher.stream));
    ABSL_RETURN_IF_ERROR(ToStatus(AddLimbSums({sums, first, launch.pass_tokens}, args, limbs,
                                              weight.slabs, epilogue, launcher),
                                  "adding the sums of limbs"));
  }
  return absl::OkStatus();
}

cudaError_t LaunchFp4(const Fp4Kernel& kernel, const PackedWeight& weight, const Operands& x,
                      const Epilogue& epilogue, float* sums, cudaStream_t stream) {
  const Fp4Problem problem{.m = epilogue.m,
                           .n = static_cast<int>(Fp4PaddedN(epilogue.n)),
                           .k = x.columns,
                           .x_codes = x.data,
                           .x_scales = x.block_scales,
                           .w_codes = weight.fp4_codes,
                           .w_scales = weight.fp4_scales,
                           .sums = sums};
  const cudaError_t error = kernel.launch(problem, stream);
  return error != cudaSuccess ? error : FinishSums(sums, problem.n, epilogue, stream);
}

}  // namespace

absl::StatusOr<GemmLaunch> PlanLaunch(const GpuCaps& caps, const PackedWeight& weight,
                                      const GemmParams& params, int64_t m,
                                      const std::optional<TilePlan>& plan) {
  const SlabMatrix& w = weight.slabs;
  const Kernel& kernel = *weight.kernel;
  GemmLaunch launch{.params = params,
                    .m = static_cast<int>(m),
                    .kernel = &kernel,
                    .fp4_kernel = caps.fp4_kernel,
                    .has_pdl = caps.compute_capability >= 90};
  BlockLayout scratch;
  PlanOperands(weight, launch, scratch);
  if (kernel.is_tiled()) {
    launch.plan = plan ? *plan : caps.PlanFor(kernel, w, launch.kernel_rows());
    launch.variant = FindVariant(w, weight.decoding, launch.operand_type, launch.plan);
    if (launch.variant == nullptr) return NotBuilt(kernel);
    launch.sums = scratch.Add(GeometryOf(w, launch.kernel_rows(), launch.plan).partial_sum_bytes);
  } else if (kernel.mainloop == Mainloop::kFp4) {
    if (launch.fp4_kernel == nullptr) return NotBuilt(kernel);
    launch.sums = scratch.Add(m * Fp4PaddedN(w.n) * kFloatBytes);
  }
  launch.scratch_bytes = scratch.size_bytes();
  return launch;
}

int64_t MostScratchBytes(const GpuCaps& caps, const Quantized& matrix, const GemmParams& params,
                         int64_t m) {
  constexpr int kParts = 6;
  // Act-order pads each group.
  const int64_t padding = matrix.g_idx ? GroupCount(matrix.scheme, matrix.k) * kSmallestGroup : 0;
  const int64_t columns = RoundUp(matrix.k + padding, 128);
  const bool per_block = params.activations.scaling == InputScaling::kPerBlock;
  int64_t bytes = m * columns * std::max(SizeOf(params.activations.source), per_block ? 4 : 2) +
                  (m + kTokenScalePadding + kLargestParts) * kFloatBytes + kParts * kBlockAlignment;
  if (per_block) bytes += SpanScaleBytes(m, matrix.k);
  if (const int limbs = LimbCount(caps.KernelFor(matrix), matrix.scheme.preset, matrix.float_type(),
                                  params.activations.source)) {
    bytes += m * (columns * 2 + kFloatBytes) +
             MostPassTokens(m, matrix.n, limbs) * limbs * matrix.n * kFloatBytes;
  }
  if (caps.fp4_kernel != nullptr && matrix.scheme.preset == Preset::kNvfp4) {
    bytes += BlockScaleBytes(m, columns) + m * Fp4PaddedN(matrix.n) * kFloatBytes;
  }
  return bytes;
}

absl::Status EnqueuePrepare(const GemmLaunch& launch, const PackedWeight& weight, const void* x,
                            Workspace workspace, Pdl pdl, cudaStream_t stream) {
  if (!launch.prepares()) return absl::OkStatus();
  const ActivationArgs args = ActivationsOf(launch, weight, x, workspace.scratch);
  if (launch.limbs > 0) {
    return ToStatus(SplitIntoLimbs(args, LimbsOf(launch, weight, workspace.scratch),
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
  Operands x = OperandsIn(launch, workspace.scratch);
  if (!launch.operands) x.data = const_cast<void*>(pointers.x);
  const Epilogue epilogue{.y = pointers.y,
                          .dtype = launch.params.out_dtype,
                          .m = launch.m,
                          .n = static_cast<int>(weight.slabs.n),
                          .channel_scales = weight.channel_scales,
                          .token_scales = launch.token_scales.In<float>(workspace.scratch),
                          .alpha = launch.params.alpha,
                          .bias = pointers.bias != nullptr ? pointers.bias : weight.bias,
                          .rectifies = launch.rectifies};
  if (launch.limbs > 0) {
    return MultiplyLimbs(launch, weight, pointers.x, epilogue, workspace,
                         {stream, pdl && launch.has_pdl});
  }
  auto* sums = launch.sums.In<float>(workspace.scratch);
  switch (launch.kernel->mainloop) {
    case Mainloop::kWarp:
    case Mainloop::kWarpgroup:
      return LaunchTiles(
          {*launch.variant, launch.plan, weight.slabs, x, epilogue, sums, workspace.counters, pdl},
          stream);
    case Mainloop::kFp4:
      return ToStatus(LaunchFp4(*launch.fp4_kernel, weight, x, epilogue, sums, stream),
                      "multiplying");
    case Mainloop::kPlain:
      break;
  }
  return ToStatus(PlainGemm(weight.slabs, x, epilogue, stream), "multiplying");
}

absl::Status Enqueue(const GemmLaunch& launch, const PackedWeight& weight,
                     const GemmPointers& pointers, Workspace workspace, Pdl pdl,
                     cudaStream_t stream) {
  ABSL_RETURN_IF_ERROR(EnqueuePrepare(launch, weight, pointers.x, workspace, pdl, stream));
  if (launch.prepares()) pdl = After(pdl);
  return EnqueueMultiply(launch, weight, pointers, workspace, pdl == Pdl::kAll, stream);
}

}  // namespace quantd::cuda
