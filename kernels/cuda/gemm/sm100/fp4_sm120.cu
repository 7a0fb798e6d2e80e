#include "kernels/cuda/gemm/sm100/fp4_gemm.cuh"

namespace quantd::cuda {
namespace {

// Reading w sets the pace, and narrow tiles spread that over more multiprocessors.
struct FewTokens : Fp4Tile {
  using Arch = cutlass::arch::Sm120;
  using Shape = cute::Shape<cute::_128, cute::_128, cute::_128>;
};

// Each row of w that is loaded serves twice the tokens.
struct ManyTokens : Fp4Tile {
  using Arch = cutlass::arch::Sm120;
  using Shape = cute::Shape<cute::_256, cute::_128, cute::_128>;
};

}  // namespace

const Fp4Kernel& Sm120Fp4Kernel() { return kCutlassFp4<FewTokens, ManyTokens>; }

}  // namespace quantd::cuda
