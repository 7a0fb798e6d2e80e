// w4afp8 on FP8 tensor cores, and NVFP4 on 16-bit ones, which hold its operands exactly.

#include "kernels/sm90/group_gemm.cuh"
#include "kernels/sm90/table_decoder.cuh"

namespace quantd::cuda {

void AddMinifloatGroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<Int4Table<DType::kE4m3>>(kernels);
  CompileGroups<E2m1Scaled<DType::kFloat16>>(kernels);
  CompileGroups<E2m1Scaled<DType::kBFloat16>>(kernels);
}

}  // namespace quantd::cuda
