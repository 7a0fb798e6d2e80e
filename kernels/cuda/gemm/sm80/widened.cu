// The FP8 and FP4 schemes on 16-bit tensor cores, which hold their operands exactly.

#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddWidenedKernels(std::vector<TileKernel>& kernels) {
  Compile<Format<Int4ToE4m3<DType::kFloat16>>>(kernels);
  Compile<Format<E2m1Scaled<DType::kFloat16>>>(kernels);
  Compile<Format<E2m1Scaled<DType::kBFloat16>>>(kernels);
  Compile<Format<InSpans<E2m1Scaled<DType::kFloat16>, Decoding::kE2m1InSpans>>>(kernels);
}

}  // namespace quantd::cuda
