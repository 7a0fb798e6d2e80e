// Block-sparse w16a16 and w8a8, for blocks of 64 and more.

#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddBlockSparseGroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<AsStored<DType::kFloat16>, Sparsity::kBlock>(kernels);
  CompileGroups<AsStored<DType::kBFloat16>, Sparsity::kBlock>(kernels);
  CompileGroups<AsStored<DType::kInt8>, Sparsity::kBlock>(kernels);
}

}  // namespace quantd::cuda
