#include "kernels/cuda/caps.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "absl/functional/function_ref.h"
#include "formats/status.h"
#include "kernels/cuda/common/status.h"
#include "kernels/cuda/layout/mxfp4.h"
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
  // All that planning reads of the call, the kernel and the weight.
  using Key = std::tuple<Routing, int64_t, int, int, int, const Kernel*, int, DType, int, int, int>;

  TilePlan Find(const Kernel& kernel, const SlabMatrix& w, const Routing& call,
                absl::FunctionRef<TilePlan()> make) {
    constexpr size_t kMostPlans = 1 << 14;
    const Key key(call, w.n, w.experts, w.k_slabs, w.slabs_per_panel, &kernel,
                  w.layout.slab_bytes(), w.float_type, w.scheme.group_size, w.scheme.block_size,
                  w.layout.param_shift);
    std::unique_lock lock(mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    lock.unlock();
    const TilePlan plan = make();
    lock.lock();
    if (known.size() >= kMostPlans) known.clear();
    return known[key] = plan;
  }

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
  int kilohertz = 0;
  if (cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal) == cudaSuccess &&
      kilohertz > 0 && properties.memoryBusWidth > 0) {
    caps.limits.memory_bytes_per_microsecond = 2e-3 * kilohertz * properties.memoryBusWidth / 8;
  }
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

const Kernel& GpuCaps::KernelFor(const Quantized& matrix) const {
  const auto choose = [&](std::span<const std::string> passed_over) -> const Kernel& {
    return ChooseKernel(matrix.scheme, matrix.float_type(), kernel_capability, passed_over,
                        Mxfp4ScaleSpread(matrix));
  };
  const Kernel& best = choose(disabled_kernels);
  if (matrix.experts == 0 || best.mainloop != Mainloop::kFp4) return best;
  std::vector<std::string> passed_over = disabled_kernels;
  passed_over.emplace_back(best.name);  // It has no grouped form.
  return choose(passed_over);
}

TilePlan GpuCaps::PlanFor(const Kernel& kernel, const SlabMatrix& w, int m) const {
  const int64_t tokens = m > kMostInvariantTokens ? TokenClass(m) : m;
  return plans_->Find(kernel, w, {tokens}, [&] { return PlanTiles(kernel, w, tokens, limits); });
}

TilePlan GpuCaps::PlanFor(const Kernel& kernel, const SlabMatrix& w, const Routing& routing) const {
  return plans_->Find(kernel, w, routing,
                      [&] { return PlanGroupedTiles(kernel, w, routing, limits); });
}

std::string GpuCaps::SharingKey() const {
  return absl::StrCat(uuid, ":", KernelBuildId(), ":sm", kernel_capability);
}

}  // namespace quantd::cuda
