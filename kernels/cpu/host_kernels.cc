#include "kernels/cpu/host_kernels.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <utility>

#include "formats/presets.h"
#include "formats/status.h"
#include "kernels/quantize/run.h"

namespace quantd {
namespace {

// Names the kernel in a trace, and adds its own lifetime to the kernel's time.
class KernelTimer {
 public:
  KernelTimer(Trace& trace, std::string kernel) : trace_(trace) {
    trace.kernel = std::move(kernel);
  }
  KernelTimer(const KernelTimer&) = delete;
  KernelTimer& operator=(const KernelTimer&) = delete;
  ~KernelTimer() {
    trace_.kernel_seconds += std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Trace& trace_;
  Clock::time_point start_ = Clock::now();
};

class HostWeight final : public ResidentWeight, public HostMatrix {
 public:
  HostWeight(Quantized matrix, std::optional<Tensor> bias, std::atomic<int64_t>& used_bytes)
      : HostMatrix{std::move(matrix), std::move(bias)}, used_bytes_(used_bytes) {
    used_bytes_ += SizeBytes();
  }
  HostWeight(const HostWeight&) = delete;
  HostWeight& operator=(const HostWeight&) = delete;
  ~HostWeight() override { used_bytes_ -= SizeBytes(); }

 private:
  int64_t SizeBytes() const { return matrix.size_bytes() + (bias ? bias->size_bytes() : 0); }

  std::atomic<int64_t>& used_bytes_;
};

class HostDevice final : public Device {
 public:
  HostDevice(DeviceInfo info, const HostKernels& kernels)
      : info_(std::move(info)), kernels_(kernels) {}

  const DeviceInfo& info() const override { return info_; }
  int64_t memory_used_bytes() const override { return used_bytes_; }

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizePlan& plan,
                                                       Trace& trace) override {
    const KernelTimer timer(trace, KernelName("quantize"));
    return RunQuantize(plan, [this](const RoundingJob& job) {
      kernels_.round(job);
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) override {
    const KernelTimer timer(trace, KernelName("dequantize"));
    ABSL_ASSIGN_OR_RETURN(Tensor out, Tensor::Zeros(dtype, {matrix.n, matrix.k}));
    kernels_.dequantize(matrix.View(), out);
    return out;
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Quantized& matrix,
                                                       const std::optional<Tensor>& bias,
                                                       Trace& /*trace*/) override {
    return std::make_unique<HostWeight>(matrix, bias, used_bytes_);
  }

  absl::StatusOr<ChainResult> Chain(std::span<const ResidentWeight* const> weights,
                                    const ChainCall& call, CheckWanted wanted,
                                    Trace& trace) override {
    const Quantized& last = static_cast<const HostWeight*>(weights.back())->matrix;
    const KernelTimer timer(trace, KernelName(Name(last.scheme.preset)));
    std::vector<const HostMatrix*> matrices;
    for (const ResidentWeight* weight : weights) {
      matrices.push_back(static_cast<const HostWeight*>(weight));
    }
    return RunHostChain(matrices, call, kernels_.gemm, wanted);
  }

 private:
  std::string KernelName(std::string_view work) const {
    return absl::StrCat(kernels_.family, "_", work);
  }

  DeviceInfo info_;
  HostKernels kernels_;
  std::atomic<int64_t> used_bytes_ = 0;
};

// That of the machine, or the limit of the container if it has one.
int64_t HostMemoryBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace

std::unique_ptr<Device> MakeHostDevice(std::string name, std::string model,
                                       const HostKernels& kernels) {
  const int64_t memory_bytes = HostMemoryBytes();
  DeviceInfo info{.name = std::move(name),
                  .model = std::move(model),
                  .memory_total_bytes = memory_bytes,
                  .memory_free_bytes = memory_bytes,
                  .most_invariant_rows = kMaxRows};
  return std::make_unique<HostDevice>(std::move(info), kernels);
}

}  // namespace quantd
