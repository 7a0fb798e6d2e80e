// w4a16 and w8a16 with float32 scales, of which a row has one in each slab.

#include "kernels/cuda/gemm/centred_decoder.cuh"
#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddCentredWgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<Centred<DType::kFloat16, 4, 128>>(kernels);
  CompileWgmma<Centred<DType::kFloat16, 8, 128>>(kernels);
}

}  // namespace quantd::cuda
