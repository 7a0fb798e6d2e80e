// Y = X * W^T in plain float32 or int32 arithmetic, in place of a tensor-core kernel that failed
// its check. It shares no decoder with those: a warp takes one row of W through the layout's index
// functions, and multiplies it by up to 16 tokens.

#include <algorithm>

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/plain.h"

namespace quantd::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kTokens = kPlainTileTokens;
constexpr int64_t kMaxBlocks = 1 << 20;

template <typename Sum, DType kType>
__device__ void MultiplyRow(const SlabMatrix& w, const Operands& x, const Epilogue& epilogue,
                            int row, int first_token, int tokens) {
  const int lane = threadIdx.x % 32;
  const int64_t panel = row / w.layout.rows();
  Sum sums[kTokens] = {};
  for (int slab = 0; slab < w.SlabCount(panel); ++slab) {
    for (int column = lane; column < w.layout.slab_codes(); column += 32) {
      const SlabOperand operand = ReadOperand(w, {panel, slab, row % w.layout.rows(), column});
      if (operand.column < 0 || operand.column >= x.columns) continue;
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t == tokens) break;
        const float value =
            LoadFloat(kType, x.data, int64_t{first_token + t} * x.columns + operand.column);
        if constexpr (kType == DType::kInt8) {
          sums[t] += static_cast<int>(value * operand.value);
        } else {
          sums[t] = fmaf(value, operand.value, sums[t]);
        }
      }
    }
  }
  Sum own = 0;
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    for (int step = 16; step > 0; step /= 2) sums[t] += __shfl_xor_sync(~0U, sums[t], step);
    if (t == lane) own = sums[t];
  }
  if (lane < tokens)
    RowWriter<1>(epilogue, row).Write(first_token + lane, {static_cast<float>(own)});
}

template <typename Sum, DType kType>
__global__ void __launch_bounds__(kThreads, 2)
    PlainKernel(SlabMatrix w, Operands x, RoutedRows routed, Epilogue epilogue) {
  const int tiles = routed.tiles != nullptr ? *routed.tile_count : CeilDiv(epilogue.m, kTokens);
  for (int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; task < w.n * tiles;
       task += int64_t{gridDim.x} * kWarps) {
    const int index = task / w.n;
    const ExpertTile tile =
        routed.tiles != nullptr
            ? routed.tiles[index]
            : ExpertTile{0, index * kTokens, min(epilogue.m - index * kTokens, kTokens)};
    MultiplyRow<Sum, kType>(w.OfExpert(tile.expert), x, epilogue.OfExpert(tile.expert), task % w.n,
                            tile.first_row, tile.rows);
  }
}

__global__ void __launch_bounds__(kThreads)
    FinishKernel(const float* sums, int64_t pitch, Epilogue epilogue) {
  const int64_t quads = epilogue.m * pitch / 4;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < quads;
       i += int64_t{gridDim.x} * kThreads) {
    const float4 quad = reinterpret_cast<const float4*>(sums)[i];
    RowWriter<4>(epilogue, 4 * i % pitch).Write(4 * i / pitch, {quad.x, quad.y, quad.z, quad.w});
  }
}

}  // namespace

cudaError_t PlainGemm(const SlabMatrix& matrix, const Operands& x, const RoutedRows& routed,
                      const Epilogue& epilogue, cudaStream_t stream) {
  auto* kernel = PlainKernel<float, DType::kFloat32>;
  if (x.dtype == DType::kFloat16) kernel = PlainKernel<float, DType::kFloat16>;
  if (x.dtype == DType::kBFloat16) kernel = PlainKernel<float, DType::kBFloat16>;
  if (x.dtype == DType::kInt8) kernel = PlainKernel<int, DType::kInt8>;
  const int64_t blocks = CeilDiv(matrix.n * CeilDiv(epilogue.m, kTokens), kWarps);
  kernel<<<std::min(blocks, kMaxBlocks), kThreads, 0, stream>>>(matrix, x, routed, epilogue);
  return cudaGetLastError();
}

cudaError_t FinishSums(const float* sums, int64_t pitch, const Epilogue& epilogue,
                       cudaStream_t stream) {
  const int64_t blocks = CeilDiv(epilogue.m * pitch / 4, kThreads);
  FinishKernel<<<std::min(blocks, kMaxBlocks), kThreads, 0, stream>>>(sums, pitch, epilogue);
  return cudaGetLastError();
}

}  // namespace quantd::cuda
