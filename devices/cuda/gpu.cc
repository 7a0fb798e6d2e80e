#include "devices/cuda/gpu.h"

#include <algorithm>

#include "formats/status.h"
#include "kernels/cuda/layout/pack.h"
#include "kernels/cuda/plan/kernel_table.h"

namespace quantd::cuda {
namespace {

// A variant without code for this GPU is left out, and its kernel then fails its check.
std::vector<TileKernel> LoadTileKernels(int shared_bytes) {
  std::vector<TileKernel> kernels;
  AddW4a16Kernels(kernels);
  AddW4a8Kernels(kernels);
  AddWidenedKernels(kernels);
  AddByteKernels(kernels);
  AddUnpackedKernels(kernels);
  AddBlockSparseKernels(kernels);
#ifdef QUANTD_WITH_SM90
  AddW4a16WgmmaKernels(kernels);
  AddW4a8WgmmaKernels(kernels);
  AddMinifloatWgmmaKernels(kernels);
  AddByteWgmmaKernels(kernels);
  AddTwoOfFourWgmmaKernels(kernels);
  AddBlockSparseWgmmaKernels(kernels);
  AddUnpackedWgmmaKernels(kernels);
#endif
#ifdef QUANTD_WITH_SM89
  AddFp8Kernels(kernels);
#endif
  std::erase_if(kernels, [shared_bytes](const TileKernel& kernel) {
    return !ToStatus(
                cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     shared_bytes),
                "loading a kernel")
                .ok();
  });
  return kernels;
}

const Fp4Kernel* FindFp4Kernel([[maybe_unused]] int capability) {
#ifdef QUANTD_WITH_SM100
  if (FamilyOf(capability) == 100) return &Sm100Fp4Kernel();
#endif
#ifdef QUANTD_WITH_SM120
  if (FamilyOf(capability) == 120) return &Sm120Fp4Kernel();
#endif
  return nullptr;
}

absl::Status CheckMachineCode(const DeviceInfo& info) {
  const cudaError_t error = ProbeMachineCode();
  if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorInvalidDeviceFunction) {
    return ToStatus(error, "loading the kernels");
  }
  cudaGetLastError();
  return absl::FailedPreconditionError(
      absl::StrCat(info.model, " is sm", info.compute_capability,
                   ", but this build has kernels for ", QUANTD_BUILT_ARCHS, "; ",
                   FamilyOf(info.compute_capability) != 0 ? "build quantd for it"
                                                          : "use a GPU from sm80 to sm121",
                   ", or leave it out with --devices"));
}

absl::StatusOr<DeviceMemory> AllocateArrivals(const Gpu& gpu) {
  const int counters = kMaxBlocksPerMultiprocessor * gpu.limits.multiprocessors;
  return gpu.context->AllocateZeros(counters * int64_t{sizeof(uint32_t)});
}

}  // namespace

absl::StatusOr<Gpu> Gpu::Open(int ordinal, int force_capability, bool uses_memory_pools) {
  cudaDeviceProp properties{};
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaGetDeviceProperties(&properties, ordinal), "describing the GPU"));
  Gpu gpu;
  gpu.info = {.model = properties.name,
              .compute_capability = 10 * properties.major + properties.minor,
              .memory_total_bytes = static_cast<int64_t>(properties.totalGlobalMem)};
  gpu.info.kernel_capability = gpu.info.compute_capability;
  const auto shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
  gpu.limits = {properties.multiProcessorCount, shared_bytes, TunedPlansOf(gpu.info.model)};
  if (force_capability > gpu.info.compute_capability) {
    return InvalidArgument("--force-arch is sm", force_capability, ", but ", gpu.info.model,
                           " is sm", gpu.info.compute_capability,
                           "; only an older one can be forced");
  }
  if (force_capability != 0) {
    gpu.info.kernel_capability = force_capability;
    gpu.limits.block_shared_bytes = std::min(shared_bytes, SharedMemoryLimit(force_capability));
  }

  ABSL_ASSIGN_OR_RETURN(
      gpu.context,
      Context::Create(ordinal, uses_memory_pools && properties.memoryPoolsSupported != 0));
  ABSL_RETURN_IF_ERROR(CheckMachineCode(gpu.info));
  gpu.tile_kernels = LoadTileKernels(shared_bytes);
  gpu.fp4_kernel = FindFp4Kernel(gpu.info.kernel_capability);
  ABSL_ASSIGN_OR_RETURN(gpu.arrivals, AllocateArrivals(gpu));
  return gpu;
}

absl::StatusOr<Gpu> Gpu::NewStream() const {
  Gpu stream{
      .info = info, .limits = limits, .tile_kernels = tile_kernels, .fp4_kernel = fp4_kernel};
  ABSL_ASSIGN_OR_RETURN(stream.context, context->NewStream());
  ABSL_ASSIGN_OR_RETURN(stream.arrivals, AllocateArrivals(stream));
  return stream;
}

const Kernel& Gpu::KernelFor(const SlabMatrix& w, DType x_type) const {
  if (w.float_type == DType::kUInt8) return PlainKernel();  // MXFP4 that could not be narrowed.
  const Kernel& kernel =
      ChooseKernel(w.scheme, w.float_type, info.kernel_capability, info.disabled_kernels);
  return TakesInput(kernel, w.float_type, x_type) ? kernel : PlainKernel();
}

}  // namespace quantd::cuda
