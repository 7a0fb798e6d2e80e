// w4a8, on int8 tensor cores.

#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddW4a8Kernels(std::vector<TileKernel>& kernels) {
  Compile<Format<Int4Shifted>>(kernels);
  Compile<Format<Int4Rescaled<false>>>(kernels);
  Compile<Format<Int4Rescaled<true>>>(kernels);
}

}  // namespace quantd::cuda
