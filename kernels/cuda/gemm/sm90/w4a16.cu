// w4a16, dense and 2:4.

#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddW4a16WgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<Int4Scaled<DType::kFloat16>>(kernels);
  CompileWgmma<Int4Scaled<DType::kBFloat16>>(kernels);
  CompileWgmma<Int4Fused>(kernels);
  CompileWgmma<Int4Scaled<DType::kFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileWgmma<Int4Scaled<DType::kBFloat16>, Sparsity::kTwoOfFour>(kernels);
}

}  // namespace quantd::cuda
