// w4a16 and w8a16 with float32 scales, dense and 2:4, and MXFP4 whose scales lie far apart.

#include "kernels/cuda/gemm/centred_decoder.cuh"
#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddCentredKernels(std::vector<TileKernel>& kernels) {
  Compile<Format<Centred<DType::kFloat16, 4>>>(kernels);
  Compile<Format<Centred<DType::kFloat16, 8>>>(kernels);
  Compile<Format<Centred<DType::kFloat16, 4>, Sparsity::kTwoOfFour>>(kernels);
  Compile<Format<Centred<DType::kFloat16, 8>, Sparsity::kTwoOfFour>>(kernels);
  Compile<Format<E2m1Unscaled>>(kernels);
  Compile<Format<InSpans<E2m1Unscaled, Decoding::kE2m1UnscaledInSpans>>>(kernels);
}

}  // namespace quantd::cuda
