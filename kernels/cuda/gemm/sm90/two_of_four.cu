// 2:4 w16a16 and w8a8.

#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddTwoOfFourWgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<AsStored<DType::kFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileWgmma<AsStored<DType::kBFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileWgmma<AsStored<DType::kInt8>, Sparsity::kTwoOfFour>(kernels);
}

}  // namespace quantd::cuda
