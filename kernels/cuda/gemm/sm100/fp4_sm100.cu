#include "kernels/cuda/gemm/sm100/fp4_gemm.cuh"

namespace quantd::cuda {
namespace {

// Reading w sets the pace, and narrow tiles spread that over more multiprocessors.
struct FewTokens : Fp4Tile {
  using Arch = cutlass::arch::Sm100;
  using Shape = cute::Shape<cute::_128, cute::_128, cute::_256>;
};

// Two multiprocessors issue each product together, and each loads half of the rows of w.
struct ManyTokens : Fp4Tile {
  using Arch = cutlass::arch::Sm100;
  using Shape = cute::Shape<cute::_256, cute::_256, cute::_256>;
  static constexpr int kBlocks = 2;
  using Schedule = cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100;
  using StoreSchedule = cutlass::epilogue::TmaWarpSpecialized2Sm;
  // A thread holds a sum, a scale and a bias for each column, so 128 would spill. Two tiles of sums
  // overlap in tensor memory by this width, to leave 48 columns for block scales, so 32 is too few.
  using StoreShape = cute::Shape<cute::_128, cute::_64>;
};

}  // namespace

const Fp4Kernel& Sm100Fp4Kernel() { return kCutlassFp4<FewTokens, ManyTokens>; }

}  // namespace quantd::cuda
