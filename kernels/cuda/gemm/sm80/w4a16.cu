// w4a16, dense and 2:4.

#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddW4a16Kernels(std::vector<TileKernel>& kernels) {
  Compile<Format<Int4Scaled<DType::kFloat16>>>(kernels);
  Compile<Format<Int4Scaled<DType::kBFloat16>>>(kernels);
  Compile<Format<Int4Scaled<DType::kFloat16>, Sparsity::kTwoOfFour>>(kernels);
  Compile<Format<Int4Scaled<DType::kBFloat16>, Sparsity::kTwoOfFour>>(kernels);
}

}  // namespace quantd::cuda
