// fp8, on FP8 tensor cores.

#include "kernels/cuda/gemm/byte_decoders.cuh"
#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddFp8WgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<E4m3Codes<DType::kE4m3>>(kernels);
  CompileWgmma<E4m3Blocks<DType::kE4m3>>(kernels);
}

}  // namespace quantd::cuda
