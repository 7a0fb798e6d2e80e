// w4afp8 and fp8 on FP8 mma.sync: the sm80 mainloop, with an instruction that came with sm89.

#include "kernels/cuda/gemm/byte_decoders.cuh"
#include "kernels/cuda/gemm/sm80/warp_gemm.cuh"

namespace quantd::cuda {

void AddFp8Kernels(std::vector<TileKernel>& kernels) {
  Compile<Format<Int4ToE4m3<DType::kE4m3>>>(kernels);
  Compile<Format<E4m3Codes<DType::kE4m3>>>(kernels);
}

}  // namespace quantd::cuda
