// Arranges a matrix in slabs. It runs once for each weight, so it favours having one index function
// over speed: every code finds its own place and is ORed into it.

#include <algorithm>

#include "kernels/cuda/layout/pack.h"

namespace quantd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWantedBlocks = 4096;

__global__ void __launch_bounds__(kThreads, 2)
    PackKernel(const __grid_constant__ SlabSource source,
               const __grid_constant__ SlabMatrix matrix) {
  const int64_t panel = blockIdx.x;
  const int columns = matrix.layout.slab_codes();
  for (int slab = blockIdx.y; slab < matrix.SlabCount(panel); slab += gridDim.y) {
    for (int i = threadIdx.x; i < matrix.layout.rows() * columns; i += kThreads) {
      PackCode(source, matrix, {panel, slab, i / columns, i % columns},
               [](uint32_t* word, uint32_t bits) { atomicOr(word, bits); });
    }
  }
}

// A thread takes a panel.
__global__ void MarkKernel(SlabMatrix matrix, LiveSlabs* live) {
  const int64_t panel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (panel >= matrix.panels()) return;
  for (int slab = 0; slab < matrix.SlabCount(panel); ++slab) {
    const int k_slab = matrix.ColumnOf(panel, slab, 0) / matrix.layout.slab_inputs();
    LiveSlabs& word = live[panel * CeilDiv(matrix.k_slabs, 32) + k_slab / 32];
    if (word.mask == 0) word.first = matrix.FirstSlab(panel) + slab;
    word.mask |= 1U << (k_slab % 32);
  }
}

}  // namespace

cudaError_t MarkLiveSlabs(const SlabMatrix& matrix, LiveSlabs* live, cudaStream_t stream) {
  MarkKernel<<<CeilDiv(matrix.panels(), 32), 32, 0, stream>>>(matrix, live);
  return cudaGetLastError();
}

cudaError_t PackSlabs(const SlabSource& source, const SlabMatrix& matrix, int64_t slabs,
                      cudaStream_t stream) {
  if (slabs == 0) return cudaSuccess;
  const int64_t panels = matrix.panels();
  const dim3 grid(panels, CeilDiv(std::min<int64_t>(slabs, kWantedBlocks), panels));
  PackKernel<<<grid, kThreads, 0, stream>>>(source, matrix);
  return cudaGetLastError();
}

cudaError_t ProbeMachineCode() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, PackKernel);
}

}  // namespace quantd::cuda
