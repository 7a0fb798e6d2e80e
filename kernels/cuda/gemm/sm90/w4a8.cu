// w4a8, on int8 tensor cores.

#include "kernels/cuda/gemm/sm90/table_decoder.cuh"
#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddW4a8WgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<Int4Shifted>(kernels);
  CompileWgmma<Int4Table<DType::kInt8>>(kernels);
}

}  // namespace quantd::cuda
