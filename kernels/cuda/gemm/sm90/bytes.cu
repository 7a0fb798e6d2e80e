// w8a16, dense and 2:4.

#include "kernels/cuda/gemm/byte_decoders.cuh"
#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddByteWgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<UInt8Scaled<DType::kFloat16>>(kernels);
  CompileWgmma<UInt8Scaled<DType::kBFloat16>>(kernels);
  CompileWgmma<UInt8Scaled<DType::kFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileWgmma<UInt8Scaled<DType::kBFloat16>, Sparsity::kTwoOfFour>(kernels);
}

}  // namespace quantd::cuda
