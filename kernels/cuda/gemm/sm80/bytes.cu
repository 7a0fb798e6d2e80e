// w8a16, and fp8 on 16-bit tensor cores, which hold its codes exactly.

#include "kernels/cuda/gemm/byte_decoders.cuh"
#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddByteKernels(std::vector<TileKernel>& kernels) {
  Compile<Format<UInt8Scaled<DType::kFloat16>>>(kernels);
  Compile<Format<UInt8Scaled<DType::kBFloat16>>>(kernels);
  Compile<Format<UInt8Scaled<DType::kFloat16>, Sparsity::kTwoOfFour>>(kernels);
  Compile<Format<UInt8Scaled<DType::kBFloat16>, Sparsity::kTwoOfFour>>(kernels);
  Compile<Format<E4m3Codes<DType::kFloat16>>>(kernels);
  Compile<Format<E4m3Blocks<DType::kFloat16>>>(kernels);
}

}  // namespace quantd::cuda
