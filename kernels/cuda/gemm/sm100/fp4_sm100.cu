#include "kernels/cuda/gemm/sm100/fp4_gemm.cuh"

namespace quantd::cuda {

const Fp4Kernel& Sm100Fp4Kernel() {
  return CutlassFp4<cutlass::arch::Sm100,
                    cute::Shape<cute::_128, cute::_128, cute::_256>>::Kernel();
}

}  // namespace quantd::cuda
