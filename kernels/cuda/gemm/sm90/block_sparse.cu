// Block-sparse w16a16 and w8a8, for blocks of 64 and more.

#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddBlockSparseWgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<AsStored<DType::kFloat16>, Sparsity::kBlock>(kernels);
  CompileWgmma<AsStored<DType::kBFloat16>, Sparsity::kBlock>(kernels);
  CompileWgmma<AsStored<DType::kInt8>, Sparsity::kBlock>(kernels);
}

}  // namespace quantd::cuda
