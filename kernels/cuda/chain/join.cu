// Puts the products of a layer side by side, and applies its activation.

#include <algorithm>

#include "kernels/cuda/chain/steps.h"
#include "kernels/cuda/common/ptx.cuh"

namespace quantd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocks = 4096;

// One column of the products.
struct Column {
  const void* product;
  int width;
  int index;

  __device__ Column(const JoinArgs& args, int column) {
    int i = 0;
    for (; column >= args.widths[i]; ++i) column -= args.widths[i];
    product = args.products[i];
    width = args.widths[i];
    index = column;
  }

  __device__ float At(DType dtype, int64_t row) const {
    return LoadFloat(dtype, product, row * width + index);
  }
};

__global__ void __launch_bounds__(kThreads) JoinKernel(const __grid_constant__ JoinArgs args) {
  ptx::LetNextKernelStart();
  const int column = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  const bool inside = column < args.columns;
  const bool gated = IsGated(args.nonlinearity);
  const Column gate(args, inside ? column : 0);
  const Column up(args, inside && gated ? args.columns + column : 0);
  ptx::WaitForPreviousKernel();
  if (!inside) return;
  for (int64_t row = blockIdx.y; row < args.m; row += gridDim.y) {
    const float y = gate.At(args.dtype, row);
    StoreFloat(args.dtype, args.out, row * args.columns + column,
               Apply(args.nonlinearity, y, gated ? up.At(args.dtype, row) : 0));
  }
}

}  // namespace

cudaError_t Join(const JoinArgs& args, const Launcher& launcher) {
  const int across = CeilDiv(args.columns, kThreads);
  return launcher.Launch(JoinKernel, dim3(across, std::clamp(kMostBlocks / across, 1, args.m)),
                         kThreads, args);
}

cudaError_t LoadJoinKernels() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, JoinKernel);
}

}  // namespace quantd::cuda
