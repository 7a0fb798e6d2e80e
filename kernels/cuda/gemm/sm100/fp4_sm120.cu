#include "kernels/cuda/gemm/sm100/fp4_gemm.cuh"

namespace quantd::cuda {

const Fp4Kernel& Sm120Fp4Kernel() {
  return CutlassFp4<cutlass::arch::Sm120,
                    cute::Shape<cute::_128, cute::_128, cute::_128>>::Kernel();
}

}  // namespace quantd::cuda
