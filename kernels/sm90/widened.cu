// The FP8 and FP4 schemes on 16-bit tensor cores, which hold their operands exactly.

#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddWidenedGroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<Format<Int4ToE4m3<DType::kFloat16>>>(kernels);
  CompileGroups<Format<E2m1Scaled<DType::kFloat16>>>(kernels);
  CompileGroups<Format<E2m1Scaled<DType::kBFloat16>>>(kernels);
}

}  // namespace quantd::cuda
