// w4a16, dense and 2:4.

#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddW4a16GroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<Int4Scaled<DType::kFloat16>>(kernels);
  CompileGroups<Int4Scaled<DType::kBFloat16>>(kernels);
  CompileGroups<Int4Scaled<DType::kFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileGroups<Int4Scaled<DType::kBFloat16>, Sparsity::kTwoOfFour>(kernels);
}

}  // namespace quantd::cuda
