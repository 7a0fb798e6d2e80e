#include "kernels/chain/enqueue.h"

#include <algorithm>
#include <utility>

#include "formats/status.h"
#include "kernels/chain/launch.h"
#include "kernels/cuda/gemm_job.h"

namespace quantd::cuda {
namespace {

static_assert(kMaxLayerWeights <= kMostJoined && kMaxTopK <= kMostRanked);

// Memory is freed in the order of the stream, so each step drops its own once it is enqueued.
class Steps {
 public:
  Steps(Gpu& gpu, std::span<const GpuWeight* const> weights, const ChainCall& call,
        const ChainPlaces& places, bool starts_early)
      : gpu_(gpu),
        context_(*gpu.context),
        weights_(weights),
        call_(call),
        places_(places),
        queue_{context_.stream(), gpu.info.compute_capability >= 90},
        starts_early_(starts_early) {}

  absl::StatusOr<const Kernel*> Enqueue() {
    DeviceMemory input;
    const void* x = places_.x;
    for (const ChainLayer& layer : std::span(call_.layers).first(call_.layers.size() - 1)) {
      ABSL_ASSIGN_OR_RETURN(DeviceMemory output, AllocateRows(layer.columns, layer.dtype()));
      ABSL_RETURN_IF_ERROR(Layer(layer, x, output.get()));
      input = std::move(output);
      x = input.get();
    }
    const ChainLayer& last = call_.layers.back();
    ABSL_RETURN_IF_ERROR(call_.Ranks(last) ? TopK(last.products.front().call, x)
                                           : Layer(last, x, places_.y));
    return kernel_;
  }

 private:
  absl::StatusOr<DeviceMemory> AllocateRows(int64_t columns, DType dtype) {
    return context_.Allocate(call_.m() * columns * SizeOf(dtype));
  }

  absl::Status Multiply(const GpuWeight& weight, const GemmCall& call, const GemmPlaces& places,
                        bool rectifies = false) {
    ABSL_ASSIGN_OR_RETURN(GemmJob job, GemmJob::Create(gpu_, weight, call, places));
    if (rectifies) job.Rectify();
    kernel_ = &job.kernel();
    const bool early = std::exchange(starts_early_, true);
    ABSL_RETURN_IF_ERROR(job.Prepare(early));
    return job.Multiply(weight, early || job.prepares());
  }

  absl::Status Layer(const ChainLayer& layer, const void* x, void* out) {
    // The other activations are too much code to unroll into every kernel's epilogue.
    const bool rectifies = layer.products.size() == 1 && layer.activation == Activation::kRelu;
    const bool joins = layer.joins() && !rectifies;
    JoinArgs join{.dtype = layer.dtype(),
                  .activation = layer.activation,
                  .m = static_cast<int>(call_.m()),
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
          Multiply(weight, layer.products[i].call, {x, places_.biases[next_], y}, rectifies));
      join.products[i] = y;
      join.widths[i] = static_cast<int>(weight.slabs.n);
    }
    return joins ? ToStatus(Join(join, queue_), "applying an activation") : absl::OkStatus();
  }

  absl::Status TopK(const GemmCall& call, const void* x) {
    const GpuWeight& weight = *weights_[next_];
    const float* bias = places_.biases[next_];
    const int64_t n = weight.slabs.n;
    const int64_t range_rows = TopKRangeRows(call);
    RankArgs args{.dtype = call.out_dtype, .m = static_cast<int>(call.m()), .k = call_.top_k};
    Arena memory;
    ABSL_ASSIGN_OR_RETURN(args.best, memory.Keep<RankKey>(AllocateRows(args.k, DType::kInt64)));
    ABSL_ASSIGN_OR_RETURN(
        args.scratch,
        memory.Keep<RankKey>(context_.Allocate(RankScratchBytes(args.m, range_rows))));
    ABSL_ASSIGN_OR_RETURN(void* scores, memory.Keep(AllocateRows(range_rows, args.dtype)));
    args.scores = scores;
    for (int64_t first = 0; first < n; first += range_rows) {
      const int64_t rows = std::min(range_rows, n - first);
      ABSL_RETURN_IF_ERROR(Multiply(*weight.Rows(first, rows), call,
                                    {x, bias != nullptr ? bias + first : nullptr, scores}));
      args.first_column = static_cast<int>(first);
      args.columns = static_cast<int>(rows);
      if (first + rows == n) {
        args.values = places_.y;
        args.indices = places_.indices;
      }
      ABSL_RETURN_IF_ERROR(ToStatus(Rank(args, queue_), "ranking"));
    }
    return absl::OkStatus();
  }

  Gpu& gpu_;
  Context& context_;
  std::span<const GpuWeight* const> weights_;
  const ChainCall& call_;
  const ChainPlaces& places_;
  Queue queue_;
  bool starts_early_;
  size_t next_ = 0;  // Among the products.
  const Kernel* kernel_ = nullptr;
};

}  // namespace

absl::StatusOr<const Kernel*> EnqueueChain(Gpu& gpu, std::span<const GpuWeight* const> weights,
                                           const ChainCall& call, const ChainPlaces& places,
                                           bool starts_early) {
  return Steps(gpu, weights, call, places, starts_early).Enqueue();
}

}  // namespace quantd::cuda
