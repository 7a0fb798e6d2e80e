#include "devices/cuda/gpu_device.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/strings/str_join.h"
#include "devices/cuda/gemm_job.h"
#include "devices/cuda/quantize.h"
#include "devices/cuda/runner.h"
#include "devices/self_test.h"
#include "formats/status.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kPaddingBytes = 1024;  // Of x, a bias and y, where a call packs them.

// A weight that takes its graphs with it.
class Resident final : public ResidentWeight {
 public:
  Resident(std::unique_ptr<GpuWeight> weight, GraphCache& graphs)
      : weight_(std::move(weight)), graphs_(graphs) {}
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident() override { graphs_.Forget(weight_.get()); }

  static const GpuWeight* WeightOf(const ResidentWeight* resident) {
    return static_cast<const Resident*>(resident)->weight_.get();
  }

 private:
  std::unique_ptr<GpuWeight> weight_;
  GraphCache& graphs_;
};

// One stream of a GPU. The first owns the second, which is its bulk().
class GpuDevice final : public Device {
 public:
  GpuDevice(Gpu gpu, std::shared_ptr<GraphCache> graphs)
      : gpu_(std::move(gpu)), graphs_(std::move(graphs)), runner_(gpu_, *graphs_) {}

  absl::Status Open() {
    ABSL_ASSIGN_OR_RETURN(probe_, gpu_.context->NewStream());
    ABSL_RETURN_IF_ERROR(gpu_.context->KeepBlocks());
    return runner_.Open();
  }

  // Call it last, since the second stream copies what is known of the GPU.
  absl::Status OpenBulk() {
    ABSL_ASSIGN_OR_RETURN(Gpu stream, gpu_.NewStream());
    bulk_ = std::make_unique<GpuDevice>(std::move(stream), graphs_);
    ABSL_RETURN_IF_ERROR(bulk_->Open());
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    ABSL_RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free_bytes, &total_bytes), "describing the GPU"));
    gpu_.info.memory_free_bytes = static_cast<int64_t>(free_bytes);
    gpu_.info.most_invariant_rows = kMostInvariantTokens;
    bulk_->gpu_.info = gpu_.info;
    return absl::OkStatus();
  }

  const DeviceInfo& info() const override { return gpu_.info; }
  int64_t memory_used_bytes() const override { return gpu_.context->used_bytes(); }

  Device& bulk() override { return bulk_ != nullptr ? *bulk_ : *this; }

  // A copy reaches the card without waiting for a multiprocessor. Whatever stops one is fatal.
  absl::Status CheckHealth() override {
    const std::scoped_lock lock(probe_mutex_);
    absl::Status status = probe_->Begin();
    if (status.ok()) {
      status = probe_->Download(gpu_.arrivals.get(), DType::kInt32, {1}).status();
    }
    if (status.ok() || absl::IsResourceExhausted(status)) return absl::OkStatus();
    return absl::UnavailableError(status.message());
  }

  int64_t DequantizeBytes(const Quantized& matrix, DType dtype) const override {
    return cuda::DequantizeBytes(matrix, dtype);
  }

  int64_t QuantizeBytes(const QuantizeCall& call) const override {
    return cuda::QuantizeBytes(call);
  }

  LoadSize LoadBytes(const Quantized& matrix, const std::optional<Tensor>& bias) const override {
    LoadSize size = GpuWeight::SizeOfLoad(gpu_, matrix);
    if (bias) size.resident_bytes += bias->size_bytes();
    return size;
  }

  int64_t ProductBytes(const Quantized& matrix, const ProductParams& params,
                       int64_t m) const override {
    return GemmJob::MostBytes(gpu_, matrix, params, m) + kPaddingBytes;
  }

  int64_t ChainBytes(const ChainCall& call) const override {
    return Device::ChainBytes(call) + ChainRunner::ExtraBytes(call);
  }

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizeCall& call,
                                                       Trace& trace) override {
    const std::scoped_lock lock(mutex_);
    return cuda::Quantize(*gpu_.context, call, trace);
  }

  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) override {
    const std::scoped_lock lock(mutex_);
    return cuda::Dequantize(*gpu_.context, matrix, dtype, trace);
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Quantized& matrix,
                                                       const std::optional<Tensor>& bias,
                                                       Trace& trace) override {
    const std::scoped_lock lock(mutex_);
    Context& context = *gpu_.context;
    ABSL_RETURN_IF_ERROR(context.Begin());
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<GpuWeight> weight, GpuWeight::Load(gpu_, matrix, bias));
    ABSL_RETURN_IF_ERROR(context.Finish(trace));
    return std::make_unique<Resident>(std::move(weight), *graphs_);
  }

  absl::StatusOr<ChainResult> Chain(std::span<const ResidentWeight* const> residents,
                                    const ChainCall& call, CheckWanted wanted,
                                    Trace& trace) override {
    std::vector<const GpuWeight*> weights(residents.size());
    std::ranges::transform(residents, weights.begin(), Resident::WeightOf);
    const std::scoped_lock lock(mutex_);
    return runner_.Run(weights, call, wanted, trace);
  }

  // The table is in order of preference, so a kernel that takes over is checked in its turn.
  absl::Status CheckKernels(std::vector<std::string>& notes) {
    DeviceInfo& info = gpu_.info;
    for (const Kernel& kernel : Kernels()) {
      absl::Status status = CheckKernel(*this, kernel);
      if (status.ok()) continue;
      if (cudaDeviceSynchronize() != cudaSuccess) {
        return absl::FailedPreconditionError(absl::StrCat(
            kernel.name, " faulted in its check, which leaves the GPU unusable: ", status.message(),
            "; start with --disable-kernels ", kernel.name));
      }
      if (absl::IsResourceExhausted(status)) return status;
      info.disabled_kernels.emplace_back(kernel.name);
      const Scheme scheme{.preset = kernel.preset,
                          .group_size = kernel.scales_sums ? kFp8BlockSize : kPerChannel,
                          .sparsity = kernel.sparsity};
      const Kernel next =
          ChooseKernel(scheme, DType::kFloat16, info.kernel_capability, info.disabled_kernels);
      notes.push_back(absl::StrCat(info.name, ": ", kernel.name,
                                   " failed its check and is switched off; ", next.name,
                                   " takes over. ", status.message()));
    }
    const std::vector<std::string> slow =
        SchemesLeftToPlainKernel(info.kernel_capability, info.disabled_kernels);
    if (!slow.empty()) {
      notes.push_back(absl::StrCat(info.name, ": no tensor-core kernel is left for ",
                                   absl::StrJoin(slow, ", "),
                                   "; cuda_plain takes over, which is many times slower"));
    }
    return Prefixed("cuda_plain, which has no stand-in, failed its check: ",
                    CheckKernel(*this, PlainKernel()));
  }

 private:
  Gpu gpu_;
  std::shared_ptr<GraphCache> graphs_;  // Of both streams.
  ChainRunner runner_;
  std::mutex mutex_;  // Held by each operation.
  std::unique_ptr<Context> probe_;
  std::mutex probe_mutex_;
  std::unique_ptr<GpuDevice> bulk_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> MakeGpuDevice(Gpu gpu, std::vector<std::string>& notes) {
  auto graphs = std::make_shared<GraphCache>(gpu.context->ordinal());
  auto device = std::make_unique<GpuDevice>(std::move(gpu), std::move(graphs));
  ABSL_RETURN_IF_ERROR(device->Open());
  ABSL_RETURN_IF_ERROR(device->CheckKernels(notes));
  ABSL_RETURN_IF_ERROR(device->OpenBulk());
  return device;
}

}  // namespace quantd::cuda
