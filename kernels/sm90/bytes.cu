// w8a16, and fp8 on FP8 tensor cores.

#include "kernels/cuda/byte_decoders.cuh"
#include "kernels/sm90/group_gemm.cuh"

namespace quantd::cuda {

void AddByteGroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<UInt8Scaled<DType::kFloat16>>(kernels);
  CompileGroups<UInt8Scaled<DType::kBFloat16>>(kernels);
  CompileGroups<UInt8Scaled<DType::kFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileGroups<UInt8Scaled<DType::kBFloat16>, Sparsity::kTwoOfFour>(kernels);
  CompileGroups<E4m3Codes<DType::kE4m3>>(kernels);
  CompileGroups<E4m3Blocks<DType::kE4m3>>(kernels);
}

}  // namespace quantd::cuda
