// w4a8, on int8 tensor cores.

#include "kernels/sm90/group_gemm.cuh"
#include "kernels/sm90/table_decoder.cuh"

namespace quantd::cuda {

void AddW4a8GroupKernels(std::vector<TileKernel>& kernels) {
  CompileGroups<Int4Shifted>(kernels);
  CompileGroups<Int4Table<DType::kInt8>>(kernels);
}

}  // namespace quantd::cuda
