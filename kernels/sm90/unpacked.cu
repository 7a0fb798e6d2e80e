// w16a16 and w8a8, dense and 2:4: their weights need no decoding.

#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddUnpackedGroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<Format<AsStored<DType::kFloat16>>>(kernels);
  CompileGroups<Format<AsStored<DType::kBFloat16>>>(kernels);
  CompileGroups<Format<AsStored<DType::kInt8>>>(kernels);
  CompileGroups<Format<AsStored<DType::kFloat16>, Sparsity::kTwoOfFour>>(kernels);
  CompileGroups<Format<AsStored<DType::kBFloat16>, Sparsity::kTwoOfFour>>(kernels);
  CompileGroups<Format<AsStored<DType::kInt8>, Sparsity::kTwoOfFour>>(kernels);
}

}  // namespace quantd::cuda
