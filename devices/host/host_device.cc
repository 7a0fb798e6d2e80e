#include "devices/host/host_device.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "formats/parallel.h"
#include "formats/placement.h"
#include "formats/presets.h"
#include "formats/status.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/gptq.h"
#include "kernels/cpu/quantize.h"
#include "kernels/reference/loops.h"
#include "ops/host_chain.h"
#include "ops/quantize_run.h"

namespace quantd {
namespace {

struct HostKernels {
  std::string_view family;  // The start of every kernel name, such as "cpu".
  void (*round)(const RoundingJob& job);
  void (*dequantize)(const QuantizedView& w, Tensor& out);
  HostGemm gemm;
};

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

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizeCall& call,
                                                       Trace& trace) override {
    const KernelTimer timer(trace, KernelName("quantize"));
    const auto round = [this](const RoundingJob& job) {
      kernels_.round(job);
      return absl::OkStatus();
    };
    // A GPU may round first and check later, but here no NaN may be converted to a code.
    QuantizeCall surveyed = call;
    for (size_t i = 0; i < surveyed.sources.size(); ++i) {
      if (!surveyed.sources[i].largest) {
        ABSL_RETURN_IF_ERROR(Survey(surveyed.sources[i], i));
      }
    }
    return RunQuantize(surveyed, round, HostGptq());
  }

  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) override {
    const KernelTimer timer(trace, KernelName("dequantize"));
    ABSL_ASSIGN_OR_RETURN(Tensor out, PlacedTensor(dtype, {matrix.n, matrix.k}));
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
    absl::InlinedVector<const HostMatrix*, 1> matrices;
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

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(std::string name) {
  return MakeHostDevice(std::move(name),
                        absl::StrCat("CPU, ", HostThreadCount(), " threads, ", cpu::SimdName()),
                        {"cpu", cpu::Round, cpu::Dequantize, cpu::Gemm});
}

std::unique_ptr<Device> MakeReferenceDevice(std::string name) {
  return MakeHostDevice(std::move(name), "CPU, plain loops",
                        {"reference", reference::Round, reference::Dequantize, reference::Gemm});
}

}  // namespace quantd
