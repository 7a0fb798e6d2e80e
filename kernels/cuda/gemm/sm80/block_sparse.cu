// Block-sparse w16a16 and w8a8, with panels of 16, 32 and 64 rows.

#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddBlockSparseKernels(std::vector<TileKernel>& kernels) {
  Compile<Format<AsStored<DType::kFloat16>, Sparsity::kBlock, 1>>(kernels);
  Compile<Format<AsStored<DType::kFloat16>, Sparsity::kBlock, 2>>(kernels);
  Compile<Format<AsStored<DType::kFloat16>, Sparsity::kBlock, 4>>(kernels);
  Compile<Format<AsStored<DType::kBFloat16>, Sparsity::kBlock, 1>>(kernels);
  Compile<Format<AsStored<DType::kBFloat16>, Sparsity::kBlock, 2>>(kernels);
  Compile<Format<AsStored<DType::kBFloat16>, Sparsity::kBlock, 4>>(kernels);
  Compile<Format<AsStored<DType::kInt8>, Sparsity::kBlock, 1>>(kernels);
  Compile<Format<AsStored<DType::kInt8>, Sparsity::kBlock, 2>>(kernels);
  Compile<Format<AsStored<DType::kInt8>, Sparsity::kBlock, 4>>(kernels);
}

}  // namespace quantd::cuda
