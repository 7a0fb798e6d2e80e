// mxfp4afp8, on FP8 tensor cores.

#include "kernels/cuda/gemm/sm90/table_decoder.cuh"
#include "kernels/cuda/gemm/sm90/wgmma_gemm.cuh"

namespace quantd::cuda {

void AddMxfp4WgmmaKernels(std::vector<TileKernel>& kernels) {
  CompileWgmma<E2m1Table>(kernels);
  CompileWgmma<InSpans<E2m1Table, Decoding::kE2m1TableInSpans>>(kernels);
}

}  // namespace quantd::cuda
