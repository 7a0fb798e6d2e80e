// Dense w16a16 and w8a8: their weights need no decoding.

#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddUnpackedWgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<AsStored<DType::kFloat16>>(kernels);
  CompileWgmma<AsStored<DType::kBFloat16>>(kernels);
  CompileWgmma<AsStored<DType::kInt8>>(kernels);
}

}  // namespace quantd::cuda
