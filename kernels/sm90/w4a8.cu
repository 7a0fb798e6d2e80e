// w4a8, on int8 tensor cores.

#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddW4a8GroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<Format<Int4Shifted>>(kernels);
  CompileGroups<Format<Int4Rescaled<false>>>(kernels);
  CompileGroups<Format<Int4Rescaled<true>>>(kernels);
}

}  // namespace quantd::cuda
