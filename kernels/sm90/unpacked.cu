// Dense w16a16 and w8a8: their weights need no decoding.

#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddUnpackedGroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<AsStored<DType::kFloat16>>(kernels);
  CompileGroups<AsStored<DType::kBFloat16>>(kernels);
  CompileGroups<AsStored<DType::kInt8>>(kernels);
}

}  // namespace quantd::cuda
