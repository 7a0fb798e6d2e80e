// Turns activations into the operands of a GEMM: in the weight's order of inputs, padded with
// zeros, and quantized by the rules of formats/rules/activations.h.
//
// A block takes one row. It reads it once for its largest magnitude, and once more, from cache, to
// write it out. If rows are few, several blocks read each, and share the writing. A scale over the
// whole tensor needs a kernel of its own before that.

#include <algorithm>

#include "formats/layouts/nvfp4_swizzle.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

namespace quantd::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kPiece = 8;  // The columns that a thread handles at once.
constexpr int kPassColumns = kThreads * kPiece;
constexpr int64_t kMaxBlocks = 1 << 16;
constexpr int kBlocksToFillGpu = 128;
// Magnitudes are compared as integers, in which infinity and NaN come last.
constexpr uint32_t kInfinityBits = 0x7F800000;

struct Piece {
  float values[kPiece];
};

template <DType kSource>
__device__ Piece LoadPiece(const ActivationArgs& args, int64_t token, int column) {
  Piece piece;
  constexpr int kBytes = kPiece * SizeOf(kSource);
  if (args.order == nullptr && args.k % kPiece == 0 && column < args.k) {
    struct alignas(kBytes < 16 ? kBytes : 16) Raw {
      uint8_t bytes[kBytes];
    };
    const Raw raw = static_cast<const Raw*>(args.x)[(token * args.k + column) / kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece.values[i] = LoadFloat(kSource, &raw, i);
    return piece;
  }
  const SlabSource source{.order = args.order, .columns = args.ordered_columns};
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    const int input = source.InputOf(column + i);
    piece.values[i] = input < 0 ? 0 : LoadFloat(kSource, args.x, token * args.k + input);
  }
  return piece;
}

template <DType kType>
__device__ void StorePiece(const Operands& out, int64_t token, int column, const Piece& piece) {
  constexpr int kBytes = kPiece * SizeOf(kType);
  struct alignas(kBytes < 16 ? kBytes : 16) Raw {
    uint8_t bytes[kBytes];
  } raw;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) StoreFloat(kType, &raw, i, piece.values[i]);
  static_cast<Raw*>(out.data)[(token * out.columns + column) / kPiece] = raw;
}

template <bool kFiniteOnly>
__device__ uint32_t LargestBits(const Piece& piece) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : piece.values) {
    const uint32_t bits = FloatToBits(value) & 0x7FFFFFFF;
    if (!kFiniteOnly || bits < kInfinityBits) largest = max(largest, bits);
  }
  return largest;
}

// Every thread of the block gets the result.
template <DType kSource, bool kFiniteOnly>
__device__ uint32_t LargestInRow(const ActivationArgs& args, int64_t token) {
  __shared__ uint32_t of_warp[kThreads / 32];
  uint32_t largest = 0;
#pragma unroll 2
  for (int column = threadIdx.x * kPiece; column < args.ordered_columns; column += kPassColumns) {
    largest = max(largest, LargestBits<kFiniteOnly>(LoadPiece<kSource>(args, token, column)));
  }
  largest = __reduce_max_sync(~0U, largest);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = __reduce_max_sync(~0U, of_warp[threadIdx.x % (kThreads / 32)]);
  __syncthreads();
  return largest;
}

template <DType kSource>
__global__ void __launch_bounds__(kThreads) LargestKernel(ActivationArgs args) {
  for (int64_t token = blockIdx.x; token < args.m; token += gridDim.x) {
    const uint32_t largest = LargestInRow<kSource, true>(args, token);
    if (threadIdx.x == 0) atomicMax(args.tensor_largest, largest);
  }
}

// Two neighbouring threads hold a block of 16.
__device__ void WriteNvfp4(const RowQuantizer& quantizer, const Operands& out, int64_t token,
                           int column, Piece piece) {
  const uint32_t pair = 3U << (threadIdx.x % 32 / 2 * 2);
  const uint32_t own = LargestBits<false>(piece);
  const ModelOptBlock block =
      quantizer.Nvfp4Block(BitsToFloat(max(own, __shfl_xor_sync(pair, own, 1))));
  if (out.dtype == DType::kFloat16) {
#pragma unroll
    for (float& value : piece.values) value = block.Operand(value);
    return StorePiece<DType::kFloat16>(out, token, column, piece);
  }
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) codes |= uint32_t{block.Code(piece.values[i])} << (4 * i);
  static_cast<uint32_t*>(out.data)[(token * out.columns + column) / kPiece] = codes;
  if (column % kNvfp4GroupSize == 0) {
    out.block_scales[SwizzledScaleIndex(token, column / kNvfp4GroupSize,
                                        out.columns / kNvfp4GroupSize)] = block.scale_bits();
  }
}

template <DType kSource>
__global__ void __launch_bounds__(kThreads, 2) PrepareKernel(ActivationArgs args) {
  ptx::LetNextKernelStart();   // The GEMM can fetch its first weights meanwhile.
  args.rule.source = kSource;  // Known to the compiler from here on.
  const Operands& out = args.operands;
  for (int64_t token = blockIdx.x; token < args.m; token += gridDim.x) {
    uint32_t largest = args.token_scales != nullptr ? LargestInRow<kSource, false>(args, token) : 0;
    const bool finite = largest < kInfinityBits;
    if (!finite) largest = 0;
    if (args.rule.scaling == InputScaling::kPerTensor) largest = *args.tensor_largest;
    const RowQuantizer quantizer(args.rule, BitsToFloat(largest));
    if (args.token_scales != nullptr && threadIdx.x == 0 && blockIdx.y == 0) {
      args.token_scales[token] = finite ? quantizer.scale() : QuietNan();
    }
    if (out.data == nullptr) continue;

    for (int column = blockIdx.y * kPassColumns + threadIdx.x * kPiece; column < out.columns;
         column += gridDim.y * kPassColumns) {
      Piece piece = finite ? LoadPiece<kSource>(args, token, column) : Piece{};
      if (args.rule.type == ActivationType::kNvfp4) {
        WriteNvfp4(quantizer, out, token, column, piece);
        continue;
      }
#pragma unroll
      for (float& value : piece.values) value = quantizer.Operand(value);
      if (out.dtype == kSource) {
        StorePiece<kSource>(out, token, column, piece);
      } else if (out.dtype == DType::kInt8) {
        StorePiece<DType::kInt8>(out, token, column, piece);
      } else if (out.dtype == DType::kE4m3) {
        StorePiece<DType::kE4m3>(out, token, column, piece);
      } else {
        StorePiece<DType::kFloat16>(out, token, column, piece);
      }
    }
  }
}

template <DType kSource>
cudaError_t Prepare(ActivationArgs args, cudaStream_t stream) {
  if (args.m == 1 && args.rule.scaling == InputScaling::kPerTensor)
    args.rule.scaling = InputScaling::kPerToken;
  const auto blocks = static_cast<unsigned>(std::min(args.m, kMaxBlocks));
  if (args.rule.scaling == InputScaling::kPerTensor) {
    const cudaError_t error = cudaMemsetAsync(args.tensor_largest, 0, sizeof(uint32_t), stream);
    if (error != cudaSuccess) return error;
    LargestKernel<kSource><<<blocks, kThreads, 0, stream>>>(args);
  }
  const unsigned passes = CeilDiv(args.operands.columns, kPassColumns);
  const dim3 grid(blocks, std::max(std::min(passes, kBlocksToFillGpu / blocks), 1U));
  PrepareKernel<kSource><<<grid, kThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace

cudaError_t PrepareActivations(const ActivationArgs& args, cudaStream_t stream) {
  switch (args.rule.source) {
    case DType::kFloat16:
      return Prepare<DType::kFloat16>(args, stream);
    case DType::kBFloat16:
      return Prepare<DType::kBFloat16>(args, stream);
    case DType::kE4m3:
      return Prepare<DType::kE4m3>(args, stream);
    default:
      return Prepare<DType::kFloat32>(args, stream);
  }
}

}  // namespace quantd::cuda
