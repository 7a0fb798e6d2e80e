// w16a16 and w8a8, dense and 2:4: their weights need no decoding.

#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddUnpackedKernels(std::vector<TileKernel>& kernels) {
  Compile<Format<AsStored<DType::kFloat16>>>(kernels);
  Compile<Format<AsStored<DType::kBFloat16>>>(kernels);
  Compile<Format<AsStored<DType::kInt8>>>(kernels);
  Compile<Format<AsStored<DType::kFloat16>, Sparsity::kTwoOfFour>>(kernels);
  Compile<Format<AsStored<DType::kBFloat16>, Sparsity::kTwoOfFour>>(kernels);
  Compile<Format<AsStored<DType::kInt8>, Sparsity::kTwoOfFour>>(kernels);
}

}  // namespace quantd::cuda
