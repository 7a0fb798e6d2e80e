#include "kernels/cuda/gemm/variants.h"

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "formats/status.h"
#include "kernels/cuda/common/status.h"

namespace quantd::cuda {
namespace {

std::vector<TileKernel> ListVariants() {
  std::vector<TileKernel> kernels;
#ifdef QUANTD_WITH_SM90
  AddW4a16WgmmaKernels(kernels);
  AddW4a8WgmmaKernels(kernels);
  AddMinifloatWgmmaKernels(kernels);
  AddMxfp4WgmmaKernels(kernels);
  AddByteWgmmaKernels(kernels);
  AddFp8WgmmaKernels(kernels);
  AddCentredWgmmaKernels(kernels);
  AddTwoOfFourWgmmaKernels(kernels);
  AddBlockSparseWgmmaKernels(kernels);
  AddUnpackedWgmmaKernels(kernels);
#endif
  AddW4a16Kernels(kernels);
  AddW4a8Kernels(kernels);
  AddWidenedKernels(kernels);
  AddByteKernels(kernels);
  AddCentredKernels(kernels);
  AddUnpackedKernels(kernels);
  AddBlockSparseKernels(kernels);
#ifdef QUANTD_WITH_SM89
  AddFp8Kernels(kernels);
#endif
  return kernels;
}

const std::vector<TileKernel>& Variants() {
  static const absl::NoDestructor<std::vector<TileKernel>> variants(ListVariants());
  return *variants;
}

bool Reads(const TileKernel& variant, Mainloop mainloop, const SlabMatrix& w, Decoding decoding) {
  return variant.mainloop == mainloop && variant.decoding == decoding &&
         variant.sparsity == w.scheme.sparsity && variant.strips == w.layout.strips &&
         SizeOf(variant.operand) == w.layout.operand_bytes && variant.grouped == (w.experts > 0);
}

}  // namespace

absl::Status LoadVariants(const Kernel& kernel, const SlabMatrix& w, Decoding decoding,
                          int shared_bytes) {
  for (const TileKernel& variant : Variants()) {
    if (!Reads(variant, kernel.mainloop, w, decoding)) continue;
    ABSL_RETURN_IF_ERROR(
        ToStatus(cudaFuncSetAttribute(variant.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      shared_bytes),
                 "loading a kernel"));
  }
  return absl::OkStatus();
}

const TileKernel* FindVariant(const SlabMatrix& w, Decoding decoding, DType operand,
                              const TilePlan& plan) {
  const auto found = std::ranges::find_if(Variants(), [&](const TileKernel& variant) {
    return Reads(variant, plan.mainloop, w, decoding) && variant.operand == operand &&
           variant.tile_tokens == plan.compiled_tokens() &&
           variant.shares_weights == plan.shares_weights && variant.most_workers >= plan.workers;
  });
  return found != Variants().end() ? &*found : nullptr;
}

}  // namespace quantd::cuda
