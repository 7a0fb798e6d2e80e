// How a GEMM on one token quantizes that itself, which saves a launch.

#pragma once

#include "kernels/cuda/gemm/prepare_row.cuh"
#include "kernels/cuda/gemm/work.cuh"

namespace quantd::cuda {

template <typename F, DType kSource>
__device__ void QuantizeLoneToken(const TileArgs& args, uint4* row, int threads) {
  constexpr DType kOperand = F::Decoder::kOperand;
  constexpr auto kType = kOperand == DType::kInt8 ? ActivationType::kInt8 : ActivationType::kE4m3;
  const int bytes = args.panel_slabs * TokenBytes(F::Layout());
  const int k = args.x_row_bytes / SizeOf(kSource);
  const InputScaling scaling = F::kScalesSums ? InputScaling::kPerBlock : args.rule.scaling;
  const ActivationArgs token{
      .x = args.x,
      .m = 1,
      .k = k,
      .rule = {kType, kSource, scaling, args.rule.static_scale},
      .ordered_columns = k,
      .operands = {row, kOperand, bytes, nullptr, const_cast<float*>(args.span_scales)},
      .token_scales = const_cast<float*>(args.epilogue.token_scales)};
  __builtin_assume(scaling != InputScaling::kPerTensor);
  __builtin_assume(!F::kScalesSums || token.operands.span_scales != nullptr);
  const Team team{threads, 1, reinterpret_cast<uint32_t*>(row) + bytes / 4};
  using Quantizer = std::conditional_t<F::kScalesSums, SpanQuantizer, RowQuantizer>;
  PrepareRow<kSource, kType, Quantizer, /*kGathers=*/false>(token, 0, team);
}

// The block's first `threads` write the codes to `row`, which is LoneTokenBytes of shared memory.
// Every block writes the same scales to global memory, and reads only what it wrote itself.
template <typename F>
__device__ void QuantizeLoneToken(const TileArgs& args, uint4* row, int threads) {
  args.rule.source == DType::kFloat16 ? QuantizeLoneToken<F, DType::kFloat16>(args, row, threads)
                                      : QuantizeLoneToken<F, DType::kBFloat16>(args, row, threads);
}

}  // namespace quantd::cuda
