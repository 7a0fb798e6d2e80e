// Turns activations into the operands of a GEMM: in the weight's order of inputs, padded with
// zeros, and quantized by the rules of formats/rules/activations.h.
//
// A block takes one row. It keeps what it can in registers while it looks for the largest
// magnitude, and reads the rest again. If rows are few, several blocks read each, and share the
// writing. A scale over the whole tensor needs a kernel of its own before that.

#include <algorithm>

#include "formats/layouts/nvfp4_swizzle.h"
#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/common/launch.h"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/gemm/activations.h"
#include "kernels/cuda/gemm/row_pieces.cuh"

namespace quantd::cuda {
namespace {

template <DType kSource, bool kGathers>
__global__ void __launch_bounds__(kMostRowThreads) LargestKernel(const ActivationArgs args) {
  ptx::LetNextKernelStart();
  ptx::WaitForPreviousKernel();
  uint32_t largest = 0;
  for (int token = blockIdx.x; token < args.m; token += gridDim.x) {
    largest = max(largest, RowPieces<kSource, kGathers>(args, token).template LargestBits<true>());
  }
  largest = LargestInBlock(largest);
  if (threadIdx.x == 0) args.tensor_largest[blockIdx.x] = largest;
}

// Whether Divider is exact for every numerator that does not round to zero, or saturate.
__device__ bool SuitsDivider(float divisor) {
  return divisor >= Divider::kLeastStep && divisor <= 1 / Divider::kLeastStep;
}

// Two neighbouring threads hold a block of 16.
template <DType kSource>
__device__ float LargestInNvfp4Block(const Piece<kSource>& piece) {
  const uint32_t own = piece.template LargestBits<false>();
  return BitsToFloat(max(own, __shfl_xor_sync(3U << (threadIdx.x % 32 / 2 * 2), own, 1)));
}

// What ModelOptBlock gives as operands. Every block's step must suit Divider.
template <DType kSource>
__device__ void WriteWidenedNvfp4(float tensor_scale, const Divider& by_widest, const Operands& out,
                                  int token, int column, const Piece<kSource>& piece) {
  const float wanted = fminf(by_widest.Divide(LargestInNvfp4Block(piece)), kE4m3Max);
  const float scale = NearestE4m3(fmaxf(wanted, 0x1p-9F));
  const Divider divider = Divider::By(scale * tensor_scale);
  StorePiece<DType::kFloat16>(out, token, column, [&](int i) {
    // Unlike a comparison, fminf also drops the NaN that a quotient's overflow leaves.
    const float magnitude = fminf(divider.Divide(fabsf(piece[i])), kE2m1Max);
    // The grid of e2m1 has two points in each binade, and below 1 is that of the binade of 1.
    const float binade = Binade(magnitude, 1);
    return copysignf(fmaf(binade, -0x1p22F, fmaf(binade, 0x1p22F, magnitude)) * scale, piece[i]);
  });
}

template <DType kSource>
__device__ void WriteNvfp4(const RowQuantizer& quantizer, const Operands& out, int token,
                           int column, const Piece<kSource>& piece) {
  const ModelOptBlock block = quantizer.Nvfp4Block(LargestInNvfp4Block(piece));
  if (out.dtype == DType::kFloat16) {
    return StorePiece<DType::kFloat16>(out, token, column,
                                       [&](int i) { return block.Operand(piece[i]); });
  }
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) codes |= uint32_t{block.Code(piece[i])} << (4 * i);
  static_cast<uint32_t*>(out.data)[PieceAt(token, out.columns, column)] = codes;
  if (column % kNvfp4GroupSize == 0) {
    out.block_scales[SwizzledScaleIndex(token, column / kNvfp4GroupSize,
                                        out.columns / kNvfp4GroupSize)] = block.scale_bits();
  }
}

template <ActivationType kType, typename Quantizer, DType kSource>
__device__ void WriteOperands(const Quantizer& quantizer, const Operands& out, int token,
                              int column, const Piece<kSource>& piece) {
  const auto operand = [&](int i) { return quantizer.Operand(piece[i]); };
  if constexpr (kType == ActivationType::kInt8) {
    StorePiece<DType::kInt8>(out, token, column, operand);
  } else if (out.dtype == DType::kE4m3) {
    StorePiece<DType::kE4m3>(out, token, column, operand);
  } else {
    StorePiece<DType::kFloat16>(out, token, column, operand);
  }
}

// Half a warp holds a span, or as much of it as the row has.
template <DType kSource>
__device__ void WriteInSpan(const ActivationRule& rule, const ActivationArgs& args, int token,
                            int column, const Piece<kSource>& piece) {
  constexpr int kLanes = kFp8BlockSize / kPiece;
  const Operands& out = args.operands;
  const int span = column / kFp8BlockSize;
  const int lanes = min((out.columns - span * kFp8BlockSize) / kPiece, kLanes);
  const uint32_t holders = ((1U << lanes) - 1) << (threadIdx.x & kLanes);
  const SpanQuantizer quantizer(
      rule, BitsToFloat(__reduce_max_sync(holders, piece.template LargestBits<false>())));
  if (out.span_scales == nullptr) {
    return StorePiece<DType::kFloat32>(out, token, column,
                                       [&](int i) { return quantizer.Operand(piece[i]); });
  }
  if (column % kFp8BlockSize == 0) {
    out.span_scales[SpanScaleIndex(token, span, args.m)] = quantizer.block_scale();
  }
  if (out.dtype == DType::kE4m3) {
    return StorePiece<DType::kE4m3>(out, token, column,
                                    [&](int i) { return quantizer.BeforeE4m3(piece[i]); });
  }
  StorePiece<DType::kFloat16>(out, token, column,
                              [&](int i) { return quantizer.BlockCode(piece[i]); });
}

// Writes the operands of a row, none of whose magnitudes exceeds `largest`. The commonest cases
// have loops of their own.
template <ActivationType kType, DType kSource, bool kGathers>
__device__ void WriteRow(const RowQuantizer& quantizer, const ActivationArgs& args, int token,
                         float largest, const RowPieces<kSource, kGathers>& row) {
  const Operands& out = args.operands;
  if constexpr (kType == ActivationType::kFloat) {
    row.ForEach([&](int column, const Piece<kSource>& piece) {
      static_cast<Piece<kSource>*>(out.data)[PieceAt(token, out.columns, column)] = piece;
    });
  } else if constexpr (kType == ActivationType::kNvfp4) {
    const float scale = quantizer.scale();
    if (out.dtype == DType::kFloat16 && SuitsDivider(scale * 0x1p-9F) &&
        SuitsDivider(scale * kE4m3Max)) {
      const Divider by_widest = Divider::By(kE2m1Max * scale);
      return row.ForEach([&](int column, const Piece<kSource>& piece) {
        WriteWidenedNvfp4(scale, by_widest, out, token, column, piece);
      });
    }
    row.ForEach([&](int column, const Piece<kSource>& piece) {
      WriteNvfp4(quantizer, out, token, column, piece);
    });
  } else {
    // A power of two changes no bit of a quotient by moving to the divisor.
    const RowQuantizer::E4m3Terms terms = quantizer.e4m3_terms();
    const float step = terms.divisor * (terms.after == 1 ? 1 : 1 / RowQuantizer::kHeldBack);
    if (kType == ActivationType::kE4m3 && kSource != DType::kE4m3 && out.dtype == DType::kE4m3 &&
        SuitsDivider(step) && largest <= 1 / Divider::kLeastStep) {
      const Divider divider = Divider::By(step);
      return row.ForEach([&](int column, const Piece<kSource>& piece) {
        StorePiece<DType::kE4m3>(out, token, column,
                                 [&](int i) { return divider.Divide(piece[i] * terms.before); });
      });
    }
    row.ForEach([&](int column, const Piece<kSource>& piece) {
      WriteOperands<kType>(quantizer, out, token, column, piece);
    });
  }
}

template <ActivationType kType, DType kSource, bool kGathers>
__device__ void WriteRow(const SpanQuantizer& quantizer, const ActivationArgs& args, int token,
                         float /*largest*/, const RowPieces<kSource, kGathers>& row) {
  if (kType == ActivationType::kE4m3 && args.rule.scaling == InputScaling::kPerBlock) {
    const ActivationRule rule{kType, kSource, InputScaling::kPerBlock};
    return row.ForEach([&](int column, const Piece<kSource>& piece) {
      WriteInSpan(rule, args, token, column, piece);
    });
  }
  row.ForEach([&](int column, const Piece<kSource>& piece) {
    WriteOperands<kType>(quantizer, args.operands, token, column, piece);
  });
}

// `Quantizer` is the one that applies args.rule.
template <DType kSource, ActivationType kType, typename Quantizer, bool kGathers>
__global__ void __launch_bounds__(kMostRowThreads, kGathers || !ptx::kHasFp8 ? 1 : 0)
    PrepareKernel(const ActivationArgs args) {
  const ActivationRule rule{kType, kSource, args.rule.scaling, args.rule.static_scale};
  const int rows = BeginRows(args);
#pragma unroll 1
  for (int token = blockIdx.x; token < rows; token += gridDim.x) {
    RowPieces<kSource, kGathers> row(args, token);
    uint32_t of_tensor = 0;
    if (rule.scaling == InputScaling::kPerTensor) {
      for (int i = threadIdx.x; i < min(args.m, int64_t{kLargestParts}); i += blockDim.x) {
        of_tensor = max(of_tensor, args.tensor_largest[i]);
      }
      of_tensor = LargestInBlock(of_tensor);
    }
    uint32_t largest = 0;
    if (args.token_scales != nullptr) largest = LargestInBlock(row.template LargestBits<false>());
    const bool finite = largest < kInfinityBits;
    if (!finite) {
      largest = 0;
      row.ReplaceByZeros();
    }
    const Quantizer quantizer(
        rule, BitsToFloat(rule.scaling == InputScaling::kPerTensor ? of_tensor : largest));
    if (args.token_scales != nullptr && threadIdx.x == 0 && blockIdx.y == 0) {
      args.token_scales[token] = finite ? quantizer.scale() : QuietNan();
    }
    if (args.operands.data != nullptr) {
      WriteRow<kType>(quantizer, args, token, BitsToFloat(largest), row);
    }
  }
}

template <DType kSource, ActivationType kType, bool kGathers>
cudaError_t Prepare(ActivationArgs args, Pdl use, cudaStream_t stream) {
  if (args.m == 1 && args.rule.scaling == InputScaling::kPerTensor) {
    args.rule.scaling = InputScaling::kPerToken;
  }
  const int pieces = CeilDiv(args.ordered_columns, kPiece);
  const int threads = std::min(RoundUp(CeilDiv(pieces, kHeldPieces), 32), kMostRowThreads);
  bool pdl = use == Pdl::kAll;
  if (args.rule.scaling == InputScaling::kPerTensor) {
    const cudaError_t error =
        LaunchOnRows(LargestKernel<kSource, kGathers>, std::min<int64_t>(args.m, kLargestParts),
                     threads, {stream, pdl}, args);
    if (error != cudaSuccess) return error;
    pdl = use != Pdl::kNone;
  }
  const auto blocks = static_cast<int>(std::min(args.m, kMostRowBlocks));
  const int passes = CeilDiv(args.operands.columns, threads * kPiece);
  const dim3 grid(blocks, std::max(std::min(passes, kBlocksToFillGpu / blocks), 1));
  auto* kernel = PrepareKernel<kSource, kType, RowQuantizer, kGathers>;
  if constexpr (kSource != DType::kE4m3 &&
                (kType == ActivationType::kInt8 || kType == ActivationType::kE4m3)) {
    if (args.rule.by_spans()) kernel = PrepareKernel<kSource, kType, SpanQuantizer, kGathers>;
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
