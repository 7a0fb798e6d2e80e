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

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/sm100/fp4_gemm.h"

namespace quantd::cuda {

// The root of CUTLASS's epilogue tree. `Stored` is float, or uint16_t for the bits of float16 and
// bfloat16 alike, so that one kernel serves both.
template <typename Stored>
struct Fp4Finish {
  struct Settings {
    float alpha;
    bool rectifies;
    DType dtype;
  };

  __device__ static float One(float sum, float channel_scale, float token_scale, float bias,
                              const Settings& settings) {
    const Epilogue of_one{.n = 1,
                          .channel_scales = &channel_scale,
                          .token_scales = &token_scale,
                          .alpha = settings.alpha,
                          .bias = &bias,
                          .rectifies = settings.rectifies};
    return RowWriter<1>(of_one, 0).Finish(0, {sum}).value[0];
  }

  template <typename Floats>
  struct Function {
    using Arguments = Settings;

    __device__ auto operator()(const Floats& sums, const Floats& channel_scales,
                               const Floats& token_scales, const Floats& bias,
                               const Settings& settings) const {
      static_assert(Floats::kElements % 2 == 0);
      const auto at = [&](int i) {
        return One(sums[i], channel_scales[i], token_scales[i], bias[i], settings);
      };
      cutlass::Array<Stored, Floats::kElements> y;
#pragma unroll
      for (int i = 0; i < int{Floats::kElements}; i += 2) {
        if constexpr (std::is_same_v<Stored, float>) {
          y[i] = at(i);
          y[i + 1] = at(i + 1);
        } else {
          const uint32_t pair = Narrow(settings.dtype, at(i), at(i + 1));
          memcpy(y.data() + i, &pair, sizeof(pair));
        }
      }
      return y;
    }
  };
};

// What a tile has unless it says otherwise. Each adds its Arch, and its Shape in tokens, rows of w
// and inputs.
struct Fp4Tile {
  static constexpr int kBlocks = 1;  // That share the tile's tokens.
  using Schedule = cutlass::gemm::collective::KernelScheduleAuto;
  using StoreSchedule = cutlass::epilogue::collective::EpilogueScheduleAuto;
  using StoreShape = cutlass::epilogue::collective::EpilogueTileAuto;
};

template <typename Tile, typename Stored>
class CutlassFp4 {
 public:
  static constexpr Fp4Variant Variant() { return {Launch, Accepts, Offsets}; }

 private:
  using Arch = typename Tile::Arch;
  using Shape = typename Tile::Shape;
  using Nvfp4 = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using RowMajor = cutlass::layout::RowMajor;
  using TensorOp = cutlass::arch::OpClassBlockScaledTensorOp;
  using Cluster = cute::Shape<cute::Int<Tile::kBlocks>, cute::_1, cute::_1>;
  using BlockShape = decltype(cute::shape_div(Shape{}, Cluster{}));
  // In elements: TMA moves multiples of 16 bytes.
  static constexpr int kCodeAlignment = 32;
  static constexpr int kYAlignment = 16 / sizeof(Stored);

  using PerChannel = cutlass::epilogue::fusion::Sm90RowBroadcast<0, BlockShape, float>;
  using PerToken = cutlass::epilogue::fusion::Sm90ColBroadcast<0, BlockShape, float>;
  using Finish =
      cutlass::epilogue::fusion::Sm90Compute<Fp4Finish<Stored>::template Function, Stored, float,
                                             cutlass::FloatRoundStyle::round_to_nearest>;
  using Tree = cutlass::epilogue::fusion::Sm90EVT<Finish, cutlass::epilogue::fusion::Sm90AccFetch,
                                                  PerChannel, PerToken, PerChannel>;

  using Store = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, TensorOp, Shape, Cluster, typename Tile::StoreShape, float, float, void, RowMajor,
      kYAlignment, Stored, RowMajor, kYAlignment, typename Tile::StoreSchedule, Tree>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, TensorOp, Nvfp4, RowMajor, kCodeAlignment, Nvfp4, cutlass::layout::ColumnMajor,
      kCodeAlignment, float, Shape, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Store::SharedStorage)>,
      typename Tile::Schedule>::CollectiveOp;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Store>>;
  static_assert(Gemm::GemmKernel::SharedStorageSize <=
                (std::is_same_v<Arch, cutlass::arch::Sm100>
                     ? cutlass::arch::sm100_smem_capacity_bytes
                     : cutlass::arch::sm120_smem_capacity_bytes));

  static typename Gemm::Arguments ArgumentsOf(const Fp4Problem& p) {
    using Code = typename Nvfp4::DataType;
    using Scale = typename Nvfp4::ScaleFactorType;
    using ScaleLayouts = typename Mainloop::Sm1xxBlkScaledConfig;
    const Epilogue& e = p.epilogue;
    const auto shape = cute::make_shape(e.m, e.n, p.k, 1);
    // The third stride is that of the batch, of which there is one.
    const auto rows_of = [](int64_t pitch) {
      return cute::make_stride(pitch, cute::_1{}, int64_t{0});
    };
    // The leaves in the order of Tree, and then its root.
    const typename Tree::Arguments tree = {{},
                                           {.ptr_row = e.channel_scales, .null_default = 1},
                                           {.ptr_col = e.token_scales, .null_default = 1},
                                           {.ptr_row = e.bias, .null_default = 0},
                                           {e.alpha, e.rectifies, e.dtype}};
    return {cutlass::gemm::GemmUniversalMode::kGemm,
            shape,
            {static_cast<const Code*>(p.x_codes), rows_of(p.k), static_cast<const Code*>(p.w_codes),
             rows_of(p.k), static_cast<const Scale*>(p.x_scales),
             ScaleLayouts::tile_atom_to_shape_SFA(shape), static_cast<const Scale*>(p.w_scales),
             ScaleLayouts::tile_atom_to_shape_SFB(shape)},
            {tree, nullptr, rows_of(e.n), static_cast<Stored*>(e.y), rows_of(e.n)}};
  }

  static bool Accepts(const Fp4Problem& problem) {
    const auto arguments = ArgumentsOf(problem);
    return SizeOf(problem.epilogue.dtype) == sizeof(Stored) &&
           Gemm::can_implement(arguments) == cutlass::Status::kSuccess &&
           Gemm::get_workspace_size(arguments) == 0;
  }

  static Fp4Offsets Offsets(const Fp4Problem& problem, int x_row, int w_row, int k) {
    const auto arguments = ArgumentsOf(problem);
    const auto at = [](const auto& strides, int row, int column) {
      return row * cute::get<0>(strides) + column * cute::get<1>(strides);
    };
    const auto& operands = arguments.mainloop;
    return {at(operands.dA, x_row, k), operands.layout_SFA(x_row, k, 0), at(operands.dB, w_row, k),
            operands.layout_SFB(w_row, k, 0),
            at(arguments.epilogue.dD, x_row, w_row) * int64_t{sizeof(Stored)}};
  }

  static cudaError_t Launch(const Fp4Problem& problem, cudaStream_t stream) {
    if (!Accepts(problem)) return cudaErrorInvalidValue;
    const cutlass::Status status = Gemm().run(ArgumentsOf(problem), /*workspace=*/nullptr, stream);
    return status == cutlass::Status::kSuccess ? cudaSuccess : cudaErrorInvalidConfiguration;
  }
};

template <typename FewTokens, typename ManyTokens>
inline constexpr Fp4Kernel kCutlassFp4 = {
    .few_tokens = CutlassFp4<FewTokens, uint16_t>::Variant(),
    .many_tokens = CutlassFp4<ManyTokens, uint16_t>::Variant(),
    .float32 = CutlassFp4<FewTokens, float>::Variant()};

}  // namespace quantd::cuda
