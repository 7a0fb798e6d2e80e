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

class HostWeight final : public ResidentWeight {
 public:
  HostWeight(Quantized matrix, std::optional<Tensor> bias, std::atomic<int64_t>& used_bytes)
      : matrix_(std::move(matrix)), bias_(std::move(bias)), used_bytes_(used_bytes) {
    used_bytes_ += SizeBytes();
  }
  HostWeight(const HostWeight&) = delete;
  HostWeight& operator=(const HostWeight&) = delete;
  ~HostWeight() override { used_bytes_ -= SizeBytes(); }

  const Quantized& matrix() const { return matrix_; }
  const std::optional<Tensor>& bias() const { return bias_; }

 private:
  int64_t SizeBytes() const { return matrix_.size_bytes() + (bias_ ? bias_->size_bytes() : 0); }

  Quantized matrix_;
  std::optional<Tensor> bias_;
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

  absl::StatusOr<Tensor> Gemm(const ResidentWeight& weight, const GemmCall& call,
                              Trace& trace) override {
    const auto& resident = static_cast<const HostWeight&>(weight);
    const KernelTimer timer(trace, KernelName(Name(resident.matrix().scheme.preset)));
    ABSL_ASSIGN_OR_RETURN(Tensor y, Tensor::Zeros(call.out_dtype, call.y_shape));
    GemmCall biased = call;
    if (!biased.bias) biased.bias = resident.bias();
    if (call.m() > 0) kernels_.gemm(resident.matrix().View(), biased, y);
    return y;
  }

  absl::StatusOr<ChainResult> Chain(std::span<const ResidentWeight* const> weights,
                                    const ChainCall& call, Trace& trace) override {
    const Quantized& last = *call.layers.back().products.back().matrix;
    const KernelTimer timer(trace, KernelName(Name(last.scheme.preset)));
    std::vector<HostMatrix> matrices;
    for (const ResidentWeight* weight : weights) {
      const auto& resident = static_cast<const HostWeight&>(*weight);
      matrices.push_back({resident.matrix(), resident.bias()});
    }
    return RunHostChain(matrices, call, kernels_.gemm);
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
