// The kernels that prepare activations. A block takes one row. If rows are few, several blocks read
// each, and share the writing. A scale over the whole tensor needs a kernel of its own before that.

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/common/launch.h"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/gemm/activations.h"
#include "kernels/cuda/gemm/prepare_row.cuh"

namespace quantd::cuda {
namespace {

template <DType kSource, bool kGathers>
__global__ void __launch_bounds__(kMostRowThreads) LargestKernel(const ActivationArgs args) {
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  const Team team = Team::OfBlock();
  uint32_t largest = 0;
  for (int token = blockIdx.x; token < args.m; token += gridDim.x) {
    largest =
        max(largest, RowPieces<kSource, kGathers>(args, token, team).template LargestBits<true>());
  }
  largest = team.Largest(largest);
  if (threadIdx.x == 0) args.tensor_largest[blockIdx.x] = largest;
}

template <DType kSource, ActivationType kType, typename Quantizer, bool kGathers>
__device__ void PrepareRows(const ActivationArgs& args) {
  const int rows = BeginRows</*kMayScatter=*/true>(args);
#pragma unroll 1
  for (int token = blockIdx.x; token < rows; token += gridDim.x) {
    PrepareRow<kSource, kType, Quantizer, kGathers>(args, token, Team::OfBlock());
  }
}

template <DType kSource, ActivationType kType, typename Quantizer, bool kGathers>
__global__ void __launch_bounds__(kMostRowThreads,
                                  kGathers || !ptx::kHasFp8 || kSource == DType::kE4m3 ? 1 : 0)
    PrepareKernel(const ActivationArgs args) {
  PrepareRows<kSource, kType, Quantizer, kGathers>(args);
}

// Whether x is neither routed nor reordered, and is only checked or becomes codes of its rule's
// type.
bool IsUsual(const ActivationArgs& args) {
  const ActivationRule& rule = args.rule;
  const bool is_routed = args.routed.gathers || args.routed.count != nullptr;
  if (is_routed || MustGather(args) || rule.scaling == InputScaling::kCompressedTensors)
    return false;
  if (rule.type == ActivationType::kFloat) return args.operands.data == nullptr;
  return rule.type != ActivationType::kE4m3 || args.operands.dtype == DType::kE4m3;
}

// The compiler drops the code of all other cases, and more rows then fit in the registers at once.
template <DType kSource, ActivationType kType, typename Quantizer>
__global__ void __launch_bounds__(kMostRowThreads) UsualPrepareKernel(ActivationArgs args) {
  args.routed = {};
  args.order = nullptr;
  if (kType == ActivationType::kFloat) args.operands.data = nullptr;
  if (kType == ActivationType::kE4m3) args.operands.dtype = DType::kE4m3;
  if (std::is_same_v<Quantizer, SpanQuantizer>) {
    args.rule.scaling = InputScaling::kPerBlock;
    __builtin_assume(args.operands.span_scales != nullptr);
  }
  PrepareRows<kSource, kType, Quantizer, /*kGathers=*/false>(args);
}

template <DType kSource, ActivationType kType, bool kGathers>
cudaError_t Prepare(const ActivationArgs& args, Pdl use, cudaStream_t stream) {
  const int threads = RowThreads(args);
  bool pdl = use == Pdl::kAll;
  if (args.rule.scaling == InputScaling::kPerTensor) {
    const cudaError_t error =
        LaunchOnRows(LargestKernel<kSource, kGathers>, std::min<int64_t>(args.m, kLargestParts),
                     threads, {stream, pdl}, args);
    if (error != cudaSuccess) return error;
    pdl = use != Pdl::kNone;
  }
  // Starting a block for each short row would take longer than its work.
  constexpr int kResidentBlocks = 32 * kBlocksToFillGpu;
  const int blocks = std::min<int>(args.rows(), threads <= 64 ? kResidentBlocks : kMostRowBlocks);
  const int passes = CeilDiv(args.operands.columns, threads * kPiece);
  const dim3 grid(blocks, std::max(std::min(passes, kBlocksToFillGpu / blocks), 1));
  auto* kernel = PrepareKernel<kSource, kType, RowQuantizer, kGathers>;
  if constexpr (kSource != DType::kE4m3 &&
                (kType == ActivationType::kInt8 || kType == ActivationType::kE4m3)) {
    if (args.rule.by_spans()) kernel = PrepareKernel<kSource, kType, SpanQuantizer, kGathers>;
  }
  if (IsUsual(args)) {
    kernel = UsualPrepareKernel<kSource, kType, RowQuantizer>;
    if constexpr (kSource != DType::kE4m3 && kType == ActivationType::kE4m3) {
      if (args.rule.by_spans()) kernel = UsualPrepareKernel<kSource, kType, SpanQuantizer>;
    }
  }
  return LaunchOnRows(kernel, grid, threads, {stream, pdl}, args);
}

template <DType kSource, ActivationType kType>
cudaError_t Prepare(const ActivationArgs& args, Pdl use, cudaStream_t stream) {
  return MustGather(args) ? Prepare<kSource, kType, true>(args, use, stream)
                          : Prepare<kSource, kType, false>(args, use, stream);
}

template <DType kSource>
cudaError_t Prepare(const ActivationArgs& args, Pdl use, cudaStream_t stream) {
  switch (args.rule.type) {
    case ActivationType::kInt8:
      return Prepare<kSource, ActivationType::kInt8>(args, use, stream);
    case ActivationType::kE4m3:
      return Prepare<kSource, ActivationType::kE4m3>(args, use, stream);
    case ActivationType::kNvfp4:
      return Prepare<kSource, ActivationType::kNvfp4>(args, use, stream);
    case ActivationType::kFloat:
      break;
  }
  return Prepare<kSource, ActivationType::kFloat>(args, use, stream);
}

}  // namespace

cudaError_t PrepareActivations(const ActivationArgs& args, Pdl use, cudaStream_t stream) {
  switch (args.rule.source) {
    case DType::kFloat16:
      return Prepare<DType::kFloat16>(args, use, stream);
    case DType::kBFloat16:
      return Prepare<DType::kBFloat16>(args, use, stream);
    case DType::kE4m3:
      return Prepare<DType::kE4m3, ActivationType::kE4m3>(args, use, stream);
    default:
      return Prepare<DType::kFloat32>(args, use, stream);
  }
}

}  // namespace quantd::cuda
