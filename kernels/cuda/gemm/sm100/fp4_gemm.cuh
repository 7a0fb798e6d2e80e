// The wrapper around CUTLASS that serves both sm100 (tcgen05) and sm120 (block-scaled mma.sync).

#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

// CuTe calls this one function of the driver directly. Linking the driver's library would keep the
// daemon from starting on machines without it, so the call goes to the runtime.
#define cuDriverGetVersion(version) static_cast<CUresult>(cudaDriverGetVersion(version))

// clang-format off: CUTLASS's headers do not stand alone, so their order matters.
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include "kernels/cuda/gemm/sm100/fp4_gemm.h"

namespace quantd::cuda {

template <typename Arch, typename TileShape>
class CutlassFp4 {
 public:
  static const Fp4Kernel& Kernel() {
    static constexpr Fp4Kernel kKernel = {Launch, Accepts, Offsets};
    return kKernel;
  }

 private:
  using Nvfp4 = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using RowMajor = cutlass::layout::RowMajor;
  using TensorOp = cutlass::arch::OpClassBlockScaledTensorOp;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  // In elements: TMA moves multiples of 16 bytes.
  static constexpr int kCodeAlignment = 32;
  static constexpr int kSumAlignment = 4;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, TensorOp, TileShape, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
      float, void, RowMajor, kSumAlignment, float, RowMajor, kSumAlignment,
      cutlass::epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, TensorOp, Nvfp4, RowMajor, kCodeAlignment, Nvfp4, cutlass::layout::ColumnMajor,
      kCodeAlignment, float, TileShape, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      cutlass::gemm::collective::KernelScheduleAuto>::CollectiveOp;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>>;

  static typename Gemm::Arguments ArgumentsOf(const Fp4Problem& p) {
    using Code = typename Nvfp4::DataType;
    using Scale = typename Nvfp4::ScaleFactorType;
    using ScaleLayouts = typename Mainloop::Sm1xxBlkScaledConfig;
    const auto shape = cute::make_shape(p.m, p.n, p.k, 1);
    // The third stride is that of the batch, of which there is one.
    const auto rows_of = [](int64_t pitch) {
      return cute::make_stride(pitch, cute::_1{}, int64_t{0});
    };
    return {cutlass::gemm::GemmUniversalMode::kGemm,
            shape,
            {static_cast<const Code*>(p.x_codes), rows_of(p.k), static_cast<const Code*>(p.w_codes),
             rows_of(p.k), static_cast<const Scale*>(p.x_scales),
             ScaleLayouts::tile_atom_to_shape_SFA(shape), static_cast<const Scale*>(p.w_scales),
             ScaleLayouts::tile_atom_to_shape_SFB(shape)},
            {{/*alpha=*/1.0F, /*beta=*/0.0F}, nullptr, rows_of(p.n), p.sums, rows_of(p.n)}};
  }

  static bool Accepts(const Fp4Problem& problem) {
    const auto arguments = ArgumentsOf(problem);
    return Gemm::can_implement(arguments) == cutlass::Status::kSuccess &&
           Gemm::get_workspace_size(arguments) == 0;
  }

  static Fp4Offsets Offsets(const Fp4Problem& problem, int x_row, int w_row, int k) {
    const auto arguments = ArgumentsOf(problem);
    const auto at = [](const auto& strides, int row, int column) {
      return row * cute::get<0>(strides) + column * cute::get<1>(strides);
    };
    const auto& operands = arguments.mainloop;
    return {at(operands.dA, x_row, k), operands.layout_SFA(x_row, k, 0), at(operands.dB, w_row, k),
            operands.layout_SFB(w_row, k, 0), at(arguments.epilogue.dD, x_row, w_row)};
  }

  static cudaError_t Launch(const Fp4Problem& problem, cudaStream_t stream) {
    if (!Accepts(problem)) return cudaErrorInvalidValue;
    const cutlass::Status status = Gemm().run(ArgumentsOf(problem), /*workspace=*/nullptr, stream);
    return status == cutlass::Status::kSuccess ? cudaSuccess : cudaErrorInvalidConfiguration;
  }
};

}  // namespace quantd::cuda
