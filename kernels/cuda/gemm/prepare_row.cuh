// Turns a row of activations into the operands of a GEMM: in the weight's order of inputs, padded
// with zeros, and quantized by the rules of formats/rules/activations.h.
//
// A team keeps what it can in registers while it looks for the largest magnitude, and reads the
// rest again.

#pragma once

#include "formats/layouts/nvfp4_swizzle.h"
#include "kernels/cuda/common/arithmetic.cuh"
#include "kernels/cuda/gemm/row_pieces.cuh"

namespace quantd::cuda {

// Whether Divider is exact for every numerator that does not round to zero, or saturate.
__device__ inline bool SuitsDivider(float divisor) {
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
                                  const Targets& targets, int column, const Piece<kSource>& piece) {
  const float wanted = fminf(by_widest.Divide(LargestInNvfp4Block(piece)), kE4m3Max);
  const float scale = NearestE4m3(fmaxf(wanted, 0x1p-9F));
  const Divider divider = Divider::By(scale * tensor_scale);
  StorePiece<DType::kFloat16>(out, targets, column, [&](int i) {
    // Unlike a comparison, fminf also drops the NaN that a quotient's overflow leaves.
    const float magnitude = fminf(divider.Divide(fabsf(piece[i])), kE2m1Max);
    // The grid of e2m1 has two points in each binade, and below 1 is that of the binade of 1.
    const float binade = Binade(magnitude, 1);
    return copysignf(fmaf(binade, -0x1p22F, fmaf(binade, 0x1p22F, magnitude)) * scale, piece[i]);
  });
}

template <DType kSource>
__device__ void WriteNvfp4(const RowQuantizer& quantizer, const Operands& out,
                           const Targets& targets, int column, const Piece<kSource>& piece) {
  const ModelOptBlock block = quantizer.Nvfp4Block(LargestInNvfp4Block(piece));
  if (out.dtype == DType::kFloat16) {
    return StorePiece<DType::kFloat16>(out, targets, column,
                                       [&](int i) { return block.Operand(piece[i]); });
  }
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) codes |= uint32_t{block.Code(piece[i])} << (4 * i);
  targets.ForEach([&](int row) {
    static_cast<uint32_t*>(out.data)[PieceAt(row, out.columns, column)] = codes;
    if (column % kNvfp4GroupSize == 0) {
      out.block_scales[SwizzledScaleIndex(row, column / kNvfp4GroupSize,
                                          out.columns / kNvfp4GroupSize)] = block.scale_bits();
    }
  });
}

template <ActivationType kType, typename Quantizer, DType kSource>
__device__ void WriteOperands(const Quantizer& quantizer, const Operands& out,
                              const Targets& targets, int column, const Piece<kSource>& piece) {
  const auto operand = [&](int i) { return quantizer.Operand(piece[i]); };
  if constexpr (kType == ActivationType::kInt8) {
    StorePiece<DType::kInt8>(out, targets, column, operand);
  } else if (out.dtype == DType::kE4m3) {
    StorePiece<DType::kE4m3>(out, targets, column, operand);
  } else {
    StorePiece<DType::kFloat16>(out, targets, column, operand);
  }
}

// Half a warp holds a span, or as much of it as the row has.
template <DType kSource>
__device__ void WriteInSpan(const ActivationRule& rule, const ActivationArgs& args,
                            const Targets& targets, int column, const Piece<kSource>& piece) {
  constexpr int kLanes = kFp8BlockSize / kPiece;
  const Operands& out = args.operands;
  const int span = column / kFp8BlockSize;
  const int lanes = min((out.columns - span * kFp8BlockSize) / kPiece, kLanes);
  const uint32_t holders = ((1U << lanes) - 1) << (threadIdx.x & kLanes);
  const SpanQuantizer quantizer(
      rule, BitsToFloat(__reduce_max_sync(holders, piece.template LargestBits<false>())));
  if (out.span_scales == nullptr) {
    return StorePiece<DType::kFloat32>(out, targets, column,
                                       [&](int i) { return quantizer.Operand(piece[i]); });
  }
  if (column % kFp8BlockSize == 0) {
    const float scale = quantizer.block_scale();
    targets.ForEach([&](int row) { out.span_scales[SpanScaleIndex(row, span, args.m)] = scale; });
  }
  if (out.dtype == DType::kE4m3) {
    return StorePiece<DType::kE4m3>(out, targets, column,
                                    [&](int i) { return quantizer.BeforeE4m3(piece[i]); });
  }
  StorePiece<DType::kFloat16>(out, targets, column,
                              [&](int i) { return quantizer.BlockCode(piece[i]); });
}

// Writes the operands of a row, none of whose magnitudes exceeds `largest`. The commonest cases
// have loops of their own.
template <ActivationType kType, DType kSource, bool kGathers>
__device__ void WriteRow(const RowQuantizer& quantizer, const ActivationArgs& args,
                         const Targets& targets, float largest,
                         const RowPieces<kSource, kGathers>& row) {
  const Operands& out = args.operands;
  if constexpr (kType == ActivationType::kFloat) {
    row.ForEach(
        [&](int column, const Piece<kSource>& piece) { CopyPiece(out, targets, column, piece); });
  } else if constexpr (kType == ActivationType::kNvfp4) {
    const float scale = quantizer.scale();
    if (out.dtype == DType::kFloat16 && SuitsDivider(scale * 0x1p-9F) &&
        SuitsDivider(scale * kE4m3Max)) {
      const Divider by_widest = Divider::By(kE2m1Max * scale);
      return row.ForEach([&](int column, const Piece<kSource>& piece) {
        WriteWidenedNvfp4(scale, by_widest, out, targets, column, piece);
      });
    }
    row.ForEach([&](int column, const Piece<kSource>& piece) {
      WriteNvfp4(quantizer, out, targets, column, piece);
    });
  } else {
    // A power of two changes no bit of a quotient by moving to the divisor.
    const RowQuantizer::E4m3Terms terms = quantizer.e4m3_terms();
    const float step = terms.divisor * (terms.after == 1 ? 1 : 1 / RowQuantizer::kHeldBack);
    if (kType == ActivationType::kE4m3 && kSource != DType::kE4m3 && out.dtype == DType::kE4m3 &&
        SuitsDivider(step) && largest <= 1 / Divider::kLeastStep) {
      const Divider divider = Divider::By(step);
      return row.ForEach([&](int column, const Piece<kSource>& piece) {
        StorePiece<DType::kE4m3>(out, targets, column,
                                 [&](int i) { return divider.Divide(piece[i] * terms.before); });
      });
    }
    row.ForEach([&](int column, const Piece<kSource>& piece) {
      WriteOperands<kType>(quantizer, out, targets, column, piece);
    });
  }
}

template <ActivationType kType, DType kSource, bool kGathers>
__device__ void WriteRow(const SpanQuantizer& quantizer, const ActivationArgs& args,
                         const Targets& targets, float /*largest*/,
                         const RowPieces<kSource, kGathers>& row) {
  if (kType == ActivationType::kE4m3 && args.rule.scaling == InputScaling::kPerBlock) {
    const ActivationRule rule{kType, kSource, InputScaling::kPerBlock};
    return row.ForEach([&](int column, const Piece<kSource>& piece) {
      WriteInSpan(rule, args, targets, column, piece);
    });
  }
  row.ForEach([&](int column, const Piece<kSource>& piece) {
    WriteOperands<kType>(quantizer, args.operands, targets, column, piece);
  });
}

// `Quantizer` is the one that applies args.rule.
template <DType kSource, ActivationType kType, typename Quantizer, bool kGathers>
__device__ void PrepareRow(const ActivationArgs& args, int token, const Team& team) {
  const ActivationRule rule{kType, kSource, args.rule.scaling, args.rule.static_scale};
  RowPieces<kSource, kGathers> row(args, token, team);
  uint32_t of_tensor = 0;
  if (rule.scaling == InputScaling::kPerTensor) {
    for (int i = threadIdx.x; i < min(args.m, int64_t{kLargestParts}); i += team.threads) {
      of_tensor = max(of_tensor, args.tensor_largest[i]);
    }
    of_tensor = team.Largest(of_tensor);
  }
  uint32_t largest = 0;
  if (args.token_scales != nullptr) largest = team.Largest(row.template LargestBits<false>());
  const bool finite = largest < kInfinityBits;
  if (!finite) {
    largest = 0;
    row.ReplaceByZeros();
  }
  const Quantizer quantizer(
      rule, BitsToFloat(rule.scaling == InputScaling::kPerTensor ? of_tensor : largest));
  const Targets targets(token, args.routed);
  if (args.token_scales != nullptr && threadIdx.x == 0 && blockIdx.y == 0) {
    const float scale = finite ? quantizer.scale() : QuietNan();
    targets.ForEach([&](int row) { args.token_scales[row] = scale; });
  }
  if (args.operands.data != nullptr) {
    WriteRow<kType>(quantizer, args, targets, BitsToFloat(largest), row);
  }
}

}  // namespace quantd::cuda
