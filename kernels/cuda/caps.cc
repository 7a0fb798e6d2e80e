#include "kernels/cuda/caps.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "formats/status.h"
#include "kernels/cuda/common/status.h"
#include "kernels/cuda/layout/pack.h"

namespace quantd::cuda {
namespace {

const Fp4Kernel* FindFp4Kernel([[maybe_unused]] int capability) {
#ifdef QUANTD_WITH_SM100
  if (FamilyOf(capability) == 100) return &Sm100Fp4Kernel();
#endif
#ifdef QUANTD_WITH_SM120
  if (FamilyOf(capability) == 120) return &Sm120Fp4Kernel();
#endif
  return nullptr;
}

absl::Status CheckMachineCode(const GpuCaps& caps) {
  const cudaError_t error = ProbeMachineCode();
  if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorInvalidDeviceFunction) {
    return ToStatus(error, "loading the kernels");
  }
  cudaGetLastError();
  return absl::FailedPreconditionError(
      absl::StrCat(caps.model, " is sm", caps.compute_capability,
                   ", but this build has kernels for ", QUANTD_BUILT_ARCHS, "; ",
                   FamilyOf(caps.compute_capability) != 0 ? "build quantd for it"
                                                          : "use a GPU from sm80 to sm121",
                   ", or leave it out with --devices"));
}

}  // namespace

struct GpuCaps::Plans {
  // M, and all that planning reads of the kernel and the weight.
  using Key = std::tuple<int, int64_t, int, int, const Kernel*, int, DType, int, int, int>;

  std::mutex mutex;
  std::map<Key, TilePlan> known;
};

absl::StatusOr<GpuCaps> GpuCaps::Of(int ordinal, int force_capability) {
  cudaDeviceProp properties{};
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaGetDeviceProperties(&properties, ordinal), "describing the GPU"));
  GpuCaps caps;
  caps.model = properties.name;
  caps.uuid = absl::BytesToHexString({properties.uuid.bytes, sizeof(properties.uuid.bytes)});
  caps.kernel_capability = caps.compute_capability = 10 * properties.major + properties.minor;
  caps.memory_bytes = static_cast<int64_t>(properties.totalGlobalMem);
  caps.has_memory_pools = properties.memoryPoolsSupported != 0;
  caps.most_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
  caps.limits = {properties.multiProcessorCount, caps.most_shared_bytes, TunedPlansOf(caps.model)};
  if (force_capability > caps.compute_capability) {
    return InvalidArgument("--force-arch is sm", force_capability, ", but ", caps.model, " is sm",
                           caps.compute_capability, "; only an older one can be forced");
  }
  if (force_capability != 0) {
    caps.kernel_capability = force_capability;
    caps.limits.block_shared_bytes =
        std::min(caps.most_shared_bytes, SharedMemoryLimit(force_capability));
  }
  caps.fp4_kernel = FindFp4Kernel(caps.kernel_capability);
  caps.plans_ = std::make_shared<Plans>();
  ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(ordinal), "opening the GPU"));
  ABSL_RETURN_IF_ERROR(CheckMachineCode(caps));
  return caps;
}

TilePlan GpuCaps::PlanFor(const Kernel& kernel, const SlabMatrix& w, int m) const {
  constexpr size_t kMostPlans = 1 << 14;
  const Plans::Key key(m, w.n, w.k_slabs, w.slabs_per_panel, &kernel, w.layout.slab_bytes(),
                       w.float_type, w.scheme.group_size, w.scheme.block_size,
                       w.layout.param_shift);
  std::unique_lock lock(plans_->mutex);
  if (const auto found = plans_->known.find(key); found != plans_->known.end()) {
    return found->second;
  }
  lock.unlock();
  const TilePlan plan = PlanTiles(kernel, w, m, limits);
  lock.lock();
  if (plans_->known.size() >= kMostPlans) plans_->known.clear();
  return plans_->known[key] = plan;
}

std::string GpuCaps::SharingKey() const {
  return absl::StrCat(uuid, ":", KernelBuildId(), ":sm", kernel_capability);
}

}  // namespace quantd::cuda
