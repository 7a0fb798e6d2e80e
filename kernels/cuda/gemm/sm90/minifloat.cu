// w4afp8 on FP8 tensor cores, and NVFP4 on 16-bit ones, which hold its operands exactly.

#include "kernels/cuda/gemm/sm90/table_decoder.cuh"
#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddMinifloatWgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<Int4Table<DType::kE4m3>>(kernels);
  CompileWgmma<E2m1Scaled<DType::kFloat16>>(kernels);
  CompileWgmma<E2m1Scaled<DType::kBFloat16>>(kernels);
}

}  // namespace quantd::cuda
