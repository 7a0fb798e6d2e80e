#include "devices/cuda/enqueue.h"

#include <algorithm>
#include <utility>

#include "devices/cuda/gemm_job.h"
#include "formats/status.h"
#include "kernels/cuda/chain/steps.h"

namespace quantd::cuda {
namespace {

static_assert(kMaxLayerWeights <= kMostJoined && kMaxTopK <= kMostRanked);

// Memory is freed in the order of the stream, so each step drops its own once it is enqueued.
class Steps {
 public:
  Steps(Gpu& gpu, std::span<const GpuWeight* const> weights, const ChainParams& params, int64_t m,
        const ChainPointers& pointers, bool pdl, absl::FunctionRef<absl::Status(double)> proceed)
      : gpu_(gpu),
        context_(*gpu.context),
        weights_(weights),
        params_(params),
        m_(m),
        pointers_(pointers),
        launcher_{context_.stream(), gpu.info.compute_capability >= 90},
        pdl_(pdl),
        proceed_(proceed) {}

  absl::StatusOr<const Kernel*> Enqueue() {
    DeviceMemory input;
    const void* x = pointers_.x;
    for (const ChainLayer& layer : std::span(params_.layers).first(params_.layers.size() - 1)) {
      ABSL_ASSIGN_OR_RETURN(DeviceMemory output, AllocateRows(layer.columns, layer.dtype()));
      ABSL_RETURN_IF_ERROR(Layer(layer, x, output.get()));
      input = std::move(output);
      x = input.get();
    }
    const ChainLayer& last = params_.layers.back();
    ABSL_RETURN_IF_ERROR(params_.Ranks(last) ? TopK(last.products.front(), x)
                                             : Layer(last, x, pointers_.y));
    return kernel_;
  }

 private:
  absl::StatusOr<DeviceMemory> AllocateRows(int64_t columns, DType dtype) {
    return context_.Allocate(m_ * columns * SizeOf(dtype));
  }

  absl::Status Multiply(const GpuWeight& weight, const GemmParams& params,
                        const GemmPointers& pointers, bool rectifies = false) {
    ABSL_RETURN_IF_ERROR(
        proceed_(static_cast<double>(m_) * static_cast<double>(weight.slabs.n * params.k)));
    ABSL_ASSIGN_OR_RETURN(GemmJob job, GemmJob::Create(gpu_, weight, params, m_, pointers));
    if (rectifies) job.Rectify();
    kernel_ = &job.kernel();
    const bool early = std::exchange(pdl_, true);
    ABSL_RETURN_IF_ERROR(job.Prepare(early));
    return job.Multiply(weight, early || job.prepares());
  }

  absl::Status Layer(const ChainLayer& layer, const void* x, void* out) {
    // The other activations are too much code to unroll into every kernel's epilogue.
    const bool rectifies = layer.products.size() == 1 && layer.nonlinearity == Nonlinearity::kRelu;
    const bool joins = layer.joins() && !rectifies;
    JoinArgs join{.dtype = layer.dtype(),
                  .nonlinearity = layer.nonlinearity,
                  .m = static_cast<int>(m_),
                  .columns = static_cast<int>(layer.columns),
                  .out = out};
    Arena memory;
    for (size_t i = 0; i < layer.products.size(); ++i, ++next_) {
      const GpuWeight& weight = *weights_[next_];
      void* y = out;
      if (joins) {
        ABSL_ASSIGN_OR_RETURN(y, memory.Keep(AllocateRows(weight.slabs.n, layer.dtype())));
      }
      ABSL_RETURN_IF_ERROR(
          Multiply(weight, layer.products[i], {x, pointers_.biases[next_], y}, rectifies));
      join.products[i] = y;
      join.widths[i] = static_cast<int>(weight.slabs.n);
    }
    return joins ? ToStatus(Join(join, launcher_), "applying an activation") : absl::OkStatus();
  }

  absl::Status TopK(const GemmParams& params, const void* x) {
    const GpuWeight& weight = *weights_[next_];
    const float* bias = pointers_.biases[next_];
    const int64_t n = weight.slabs.n;
    const int64_t range_rows = TopKRangeRows(m_, n);
    RankArgs args{.dtype = params_.out_dtype, .m = static_cast<int>(m_), .k = params_.top_k};
    Arena memory;
    ABSL_ASSIGN_OR_RETURN(args.best, memory.Keep<RankKey>(AllocateRows(args.k, DType::kInt64)));
    ABSL_ASSIGN_OR_RETURN(
        args.scratch,
        memory.Keep<RankKey>(context_.Allocate(RankScratchBytes(args.m, range_rows))));
    ABSL_ASSIGN_OR_RETURN(float* scores,
                          memory.Keep<float>(AllocateRows(range_rows, DType::kFloat32)));
    args.scores = scores;
    for (int64_t first = 0; first < n; first += range_rows) {
      const int64_t rows = std::min(range_rows, n - first);
      ABSL_RETURN_IF_ERROR(Multiply(*weight.Rows(first, rows), params,
                                    {x, bias != nullptr ? bias + first : nullptr, scores}));
      args.first_column = static_cast<int>(first);
      args.columns = static_cast<int>(rows);
      if (first + rows == n) {
        args.values = pointers_.y;
        args.indices = pointers_.indices;
      }
      ABSL_RETURN_IF_ERROR(ToStatus(Rank(args, launcher_), "ranking"));
    }
    return absl::OkStatus();
  }

  Gpu& gpu_;
  Context& context_;
  std::span<const GpuWeight* const> weights_;
  const ChainParams& params_;
  int64_t m_;
  const ChainPointers& pointers_;
  Launcher launcher_;
  bool pdl_;
  absl::FunctionRef<absl::Status(double)> proceed_;
  size_t next_ = 0;  // Among the products.
  const Kernel* kernel_ = nullptr;
};

}  // namespace

absl::StatusOr<const Kernel*> EnqueueChain(Gpu& gpu, std::span<const GpuWeight* const> weights,
                                           const ChainParams& params, int64_t m,
                                           const ChainPointers& pointers, bool pdl,
                                           absl::FunctionRef<absl::Status(double)> proceed) {
  return Steps(gpu, weights, params, m, pointers, pdl, proceed).Enqueue();
}

}  // namespace quantd::cuda
