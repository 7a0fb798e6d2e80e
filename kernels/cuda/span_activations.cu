// Turns activations into the operands of a GEMM by the rules of SpanQuantizer, in plain code. A
// block takes one row, and a warp one span of it at a time.

#include <algorithm>

#include "kernels/cuda/launch.h"

namespace quantd::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kResidentBlocks = 2;  // Unasked, the compiler aims for more, and spills.
constexpr int64_t kMaxBlocks = 1 << 16;

__global__ void __launch_bounds__(kThreads, kResidentBlocks) SpanKernel(const ActivationArgs args) {
  const Operands& out = args.operands;
  const auto inputs = static_cast<int>(SpanQuantizer::SpanInputs(args.rule, args.k));
  const int lane = threadIdx.x % 32;
  for (int64_t token = blockIdx.x; token < args.m; token += gridDim.x) {
    const auto load = [&](int column) {
      return LoadFloat(args.rule.source, args.x, token * args.k + column);
    };
    const auto store = [&](int column, float operand) {
      StoreFloat(out.dtype, out.data, token * out.columns + column, operand);
    };
    bool finite = true;
    for (int column = threadIdx.x; column < args.k; column += kThreads) {
      finite = finite && IsFinite(load(column));
    }
    finite = __syncthreads_and(finite) != 0;
    const int columns = finite ? args.k : 0;
    for (int column = columns + threadIdx.x; column < out.columns; column += kThreads) {
      store(column, 0);
    }
    if (!finite && threadIdx.x == 0) args.token_scales[token] = QuietNan();

    for (int first = threadIdx.x / 32 * inputs; first < columns; first += kWarps * inputs) {
      const int end = min(first + inputs, columns);
      float largest = 0;
      for (int column = first + lane; column < end; column += 32) {
        largest = fmaxf(largest, fabsf(load(column)));
      }
      const SpanQuantizer quantizer(args.rule,
                                    BitsToFloat(__reduce_max_sync(~0U, FloatToBits(largest))));
      for (int column = first + lane; column < end; column += 32) {
        const float x = load(column);
        store(column, out.span_scales != nullptr ? quantizer.BlockCode(x) : quantizer.Operand(x));
      }
      if (lane == 0 && out.span_scales != nullptr) {
        out.span_scales[SpanScaleIndex(token, first / inputs, args.m)] = quantizer.block_scale();
      }
      if (first + lane == 0) args.token_scales[token] = quantizer.row_scale();
    }
  }
}

}  // namespace

cudaError_t PrepareSpans(const ActivationArgs& args, cudaStream_t stream) {
  SpanKernel<<<std::min(args.m, kMaxBlocks), kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace quantd::cuda
