#include "devices/cuda/gpu_device.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_join.h"
#include "devices/cuda/gpu_weight.h"
#include "devices/cuda/kernel_check.h"
#include "devices/cuda/pinning.h"
#include "devices/cuda/quantize.h"
#include "devices/cuda/runner.h"
#include "formats/status.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kPaddingBytes = 1024;  // Of x, a bias and y, where a call packs them.
constexpr int64_t kMostPartialSumBytes = int64_t{64} << 20;  // Two tiles for each multiprocessor.

// What a GPU's two streams have in common.
struct Common {
  explicit Common(int ordinal) : graphs(ordinal) {}

  GraphCache graphs;
  std::atomic<int64_t> shared_bytes = 0;  // Of weights that other processes can map.
  bool quantizes_only = false;
};

// A weight whose destructor drops the CUDA graphs that use it.
class Resident final : public ResidentWeight {
 public:
  Resident(std::unique_ptr<GpuWeight> weight, Common& common)
      : weight_(std::move(weight)), common_(common) {
    common_.shared_bytes += weight_->shared_bytes();
  }
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident() override {
    common_.graphs.Forget(weight_.get());
    common_.shared_bytes -= weight_->shared_bytes();
  }

  static const GpuWeight* WeightOf(const ResidentWeight* resident) {
    return static_cast<const Resident*>(resident)->weight_.get();
  }

 private:
  std::unique_ptr<GpuWeight> weight_;
  Common& common_;
};

// One stream of a GPU. The first owns the second, which is its bulk().
class GpuDevice final : public Device {
 public:
  GpuDevice(Gpu gpu, const std::string& name, std::shared_ptr<Common> common)
      : gpu_(std::move(gpu)),
        info_{.name = name,
              .model = gpu_.caps.model,
              .compute_capability = gpu_.caps.compute_capability,
              .kernel_capability = gpu_.caps.kernel_capability,
              .memory_total_bytes = gpu_.caps.memory_bytes,
              .most_invariant_rows = kMostInvariantTokens,
              .sharing_key = gpu_.caps.SharingKey(),
              .uuid = gpu_.caps.uuid},
        common_(std::move(common)),
        runner_(gpu_, common_->graphs) {}

  absl::Status Open() {
    ABSL_ASSIGN_OR_RETURN(probe_, gpu_.context->NewStream());
    ABSL_RETURN_IF_ERROR(gpu_.context->KeepBlocks());
    return runner_.Open();
  }

  // Call it last, since the second stream copies what is known of the GPU.
  absl::Status OpenBulk() {
    ABSL_ASSIGN_OR_RETURN(Gpu stream, gpu_.NewStream());
    bulk_ = std::make_unique<GpuDevice>(std::move(stream), info_.name, common_);
    ABSL_RETURN_IF_ERROR(bulk_->Open());
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    ABSL_RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free_bytes, &total_bytes), "describing the GPU"));
    info_.memory_free_bytes = static_cast<int64_t>(free_bytes);
    info_.disabled_kernels = gpu_.caps.disabled_kernels;
    bulk_->info_ = info_;
    return absl::OkStatus();
  }

  const DeviceInfo& info() const override { return info_; }
  int64_t memory_used_bytes() const override {
    return gpu_.context->used_bytes() + common_->shared_bytes;
  }

  Device& bulk() override { return bulk_ != nullptr ? *bulk_ : *this; }

  // Probes with a copy, which needs no free SM. Any failure of it means that the GPU is lost.
  absl::Status CheckHealth() override {
    const std::scoped_lock lock(probe_mutex_);
    absl::Status status = probe_->Begin();
    if (status.ok()) {
      status = probe_->Download(gpu_.counters(), DType::kInt32, {1}).status();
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
    return GpuWeight::SizeOfLoad(gpu_.caps, matrix, bias.has_value());
  }

  int64_t ProductBytes(const Quantized& matrix, const ProductParams& params,
                       int64_t m) const override {
    return MostScratchBytes(gpu_.caps, matrix, params, m) +
           m * (matrix.k * SizeOf(params.activations.source) +
                matrix.n * SizeOf(params.out_dtype)) +
           matrix.n * SizeOf(DType::kFloat32) + kPaddingBytes;
  }

  int64_t ChainBytes(const ChainCall& call) const override {
    const int64_t bytes = Device::ChainBytes(call) + ChainRunner::ExtraBytes(call);
    // The partial sums of stream-K count only where they may not fit into the kept block.
    return bytes + kMostPartialSumBytes <= Context::kKeptBytes ? bytes
                                                               : bytes + kMostPartialSumBytes;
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
    if (common_->quantizes_only) {
      return absl::FailedPreconditionError(
          "the daemon runs with --quantize-only, so its GPUs hold no weights; start it without");
    }
    const std::scoped_lock lock(mutex_);
    Context& context = *gpu_.context;
    ABSL_RETURN_IF_ERROR(context.Begin());
    absl::StatusOr<std::unique_ptr<GpuWeight>> weight = GpuWeight::Load(gpu_, matrix, bias);
    absl::Status status = weight.status();
    status.Update(context.Finish(trace));
    ABSL_RETURN_IF_ERROR(status);
    return std::make_unique<Resident>(*std::move(weight), *common_);
  }

  absl::StatusOr<ChainResult> Chain(std::span<const ResidentWeight* const> residents,
                                    const ChainCall& call, CheckWanted wanted,
                                    Trace& trace) override {
    absl::InlinedVector<const PackedWeight*, 1> weights(residents.size());
    std::ranges::transform(residents, weights.begin(), Resident::WeightOf);
    const std::scoped_lock lock(mutex_);
    return runner_.Run(weights, call, wanted, trace);
  }

  std::shared_ptr<const void> Pin(std::span<std::byte> memory) override {
    return PinHostMemory(gpu_.context->ordinal(), memory);
  }

  absl::StatusOr<int64_t> SharedBytes(int64_t resident_bytes) const override {
    return SharedBlock::PaddedSize(gpu_.context->ordinal(), resident_bytes);
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> CopyToShare(
      const ResidentWeight& resident) override {
    const std::scoped_lock lock(mutex_);
    Context& context = *gpu_.context;
    ABSL_RETURN_IF_ERROR(context.BeginUntimed(Lifetime::kAny));
    context.ReleaseSpareMemory();  // Such as what earlier weights have left for their copies.
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<GpuWeight> copy,
                          Resident::WeightOf(&resident)->CopyToShare(context));
    return std::make_unique<Resident>(std::move(copy), *common_);
  }

  absl::StatusOr<ExportedWeight> Export(const ResidentWeight& resident) const override {
    ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(gpu_.context->ordinal()), "selecting the GPU"));
    return Resident::WeightOf(&resident)->Export();
  }

  // The table is in order of preference, so a kernel that takes over is checked in its turn.
  absl::Status CheckKernels(std::vector<std::string>& notes) {
    std::vector<std::string> lines;
    const MatrixLoader load = quantd::LoaderOf(*this);
    for (const Kernel& kernel : Kernels()) {
      ABSL_RETURN_IF_ERROR(CheckOrDisable(gpu_, kernel, load, lines));
    }
    const std::vector<std::string> slow =
        SchemesLeftToPlainKernel(gpu_.caps.kernel_capability, gpu_.caps.disabled_kernels);
    if (!slow.empty()) {
      lines.push_back(absl::StrCat("no tensor-core kernel is left for ", absl::StrJoin(slow, ", "),
                                   "; cuda_plain takes over, which is many times slower"));
    }
    for (const std::string& line : lines) notes.push_back(absl::StrCat(info_.name, ": ", line));
    return CheckOrDisable(gpu_, PlainKernel(), load, lines);
  }

 private:
  Gpu gpu_;
  DeviceInfo info_;
  std::shared_ptr<Common> common_;
  ChainRunner runner_;
  std::mutex mutex_;  // Held by each operation.
  std::unique_ptr<Context> probe_;
  std::mutex probe_mutex_;
  std::unique_ptr<GpuDevice> bulk_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> MakeGpuDevice(Gpu gpu, const std::string& name,
                                                      std::vector<std::string>& notes,
                                                      bool quantizes_only) {
  auto common = std::make_shared<Common>(gpu.context->ordinal());
  common->quantizes_only = quantizes_only;
  auto device = std::make_unique<GpuDevice>(std::move(gpu), name, std::move(common));
  ABSL_RETURN_IF_ERROR(device->Open());
  ABSL_RETURN_IF_ERROR(quantizes_only ? absl::OkStatus() : device->CheckKernels(notes));
  ABSL_RETURN_IF_ERROR(device->OpenBulk());
  return device;
}

}  // namespace quantd::cuda
