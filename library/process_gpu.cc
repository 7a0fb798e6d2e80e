#include "library/process_gpu.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "devices/cuda/discovery.h"
#include "devices/cuda/kernel_check.h"
#include "formats/status.h"
#include "kernels/cuda/common/driver.h"

namespace quantd::library {
namespace {

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

absl::StatusOr<int> ForcedCapability() {
  const std::string_view arch = Variable("QUANTD_FORCE_ARCH");
  int capability = 0;
  if (arch.empty() ||
      (absl::SimpleAtoi(absl::StripPrefix(arch, "sm"), &capability) && FamilyOf(capability) != 0)) {
    return capability;
  }
  return InvalidArgument("QUANTD_FORCE_ARCH is ", Quoted(arch), "; use sm80, sm86, sm89 or sm90");
}

}  // namespace

CudaScope::CudaScope(int ordinal) {
  QUANTD_DRIVER(cuCtxGetCurrent, &previous_);
  cudaThreadExchangeStreamCaptureMode(&mode_);
  cudaSetDevice(ordinal);
}

CudaScope::~CudaScope() {
  cudaThreadExchangeStreamCaptureMode(&mode_);
  QUANTD_DRIVER(cuCtxSetCurrent, previous_);
}

ProcessGpu::ProcessGpu(cuda::Gpu gpu, std::unique_ptr<cuda::Context> second_stream)
    : gpu_(std::move(gpu)), streams_(std::move(second_stream), gpu_.caps.counter_bytes()) {}

absl::StatusOr<ProcessGpu*> ProcessGpu::Get(int ordinal) {
  static std::mutex mutex;
  static absl::NoDestructor<std::map<int, ProcessGpu*>> opened;
  const std::scoped_lock lock(mutex);
  if (const auto found = opened->find(ordinal); found != opened->end()) return found->second;

  ABSL_ASSIGN_OR_RETURN(const int count, cuda::CountGpus());
  if (ordinal < 0 || ordinal >= count) {
    return InvalidArgument("device is GPU ", ordinal, ", but ", count,
                           " GPUs were found; they count from 0, and there is also the CPU");
  }
  ABSL_ASSIGN_OR_RETURN(const int forced, ForcedCapability());
  const CudaScope scope(ordinal);
  ABSL_ASSIGN_OR_RETURN(cuda::Gpu gpu, cuda::Gpu::Open(ordinal, forced));
  gpu.caps.disabled_kernels =
      absl::StrSplit(Variable("QUANTD_DISABLE_KERNELS"), ',', absl::SkipEmpty());
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<cuda::Context> second, gpu.context->NewStream());
  return (*opened)[ordinal] = new ProcessGpu(std::move(gpu), std::move(second));
}

// A kernel that takes over from a failed one is checked in turn.
absl::Status ProcessGpu::CheckKernelsFor(const Quantized& matrix) {
  while (true) {
    const Kernel& kernel = gpu_.caps.KernelFor(matrix);
    if (checked_.contains(&kernel)) return absl::OkStatus();
    std::vector<std::string> notes;
    ABSL_RETURN_IF_ERROR(cuda::CheckOrDisable(gpu_, kernel, cuda::LoaderOf(gpu_), notes));
    for (const std::string& note : notes) std::fprintf(stderr, "quantd: %s\n", note.c_str());
    if (!notes.empty()) checked_.erase(&PlainKernel());  // It may have more to serve now.
    checked_.insert(&kernel);
  }
}

absl::StatusOr<std::unique_ptr<cuda::GpuWeight>> ProcessGpu::Load(
    const Quantized& matrix, const std::optional<Tensor>& bias) {
  const std::scoped_lock lock(mutex_);
  ABSL_RETURN_IF_ERROR(gpu_.context->BeginUntimed(cuda::Lifetime::kAny));
  ABSL_RETURN_IF_ERROR(CheckKernelsFor(matrix));
  ABSL_ASSIGN_OR_RETURN(auto weight, cuda::GpuWeight::Load(gpu_, matrix, bias));
  ABSL_RETURN_IF_ERROR(gpu_.context->Wait());
  gpu_.context->ReleaseSpareMemory();
  return weight;
}

absl::StatusOr<cuda::DeviceMemory> ProcessGpu::Upload(std::span<const float> values) {
  const std::scoped_lock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(cuda::DeviceMemory memory, gpu_.context->Upload(std::as_bytes(values)));
  ABSL_RETURN_IF_ERROR(gpu_.context->Wait());
  return memory;
}

absl::Status ProcessGpu::Download(std::span<float> to, const float* from) {
  const std::scoped_lock lock(mutex_);
  ABSL_RETURN_IF_ERROR(gpu_.context->CopyOut(std::as_writable_bytes(to), from));
  return gpu_.context->Wait();
}

void ProcessGpu::ReleaseFreedMemory() const {
  cudaStreamSynchronize(gpu_.context->stream());
  gpu_.context->ReleaseSpareMemory();
}

}  // namespace quantd::library
