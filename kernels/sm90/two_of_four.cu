// 2:4 w16a16 and w8a8.

#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddTwoOfFourGroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<AsStored<DType::kFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileGroups<AsStored<DType::kBFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileGroups<AsStored<DType::kInt8>, Sparsity::kTwoOfFour>(kernels);
}

}  // namespace quantd::cuda
