#include "bench/measure.h"

#include <algorithm>

#include "bench/checks.h"
#include "bench/copies.h"
#include "bench/probes.h"
#include "bench/timer.h"
#include "devices/cuda/gemm_job.h"
#include "devices/cuda/quantize.h"
#include "formats/status.h"
#include "kernels/cuda/plan/cost_model.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/random.h"

namespace quantd::bench {
namespace {

using cuda::GemmJob;

constexpr float kWeightDeviation = 0.02F;

absl::StatusOr<std::vector<double>> TimeCublas(cuda::Context& context, const Cublas& cublas,
                                               const Tensor& w, std::span<const Tensor> inputs) {
  std::vector<cuda::DeviceMemory> copies(ColdCopies(w.size_bytes()));
  for (cuda::DeviceMemory& copy : copies) {
    ABSL_ASSIGN_OR_RETURN(copy, context.Upload(w.bytes()));
  }
  std::vector<double> times;
  for (const Tensor& input : inputs) {
    const auto m = static_cast<int>(input.dim(0));
    const auto n = static_cast<int>(w.dim(0));
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory x, context.Upload(input.bytes()));
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory y, context.AllocateZeros(int64_t{2} * m * n));
    const auto launch = [&](int copy) {
      const auto linear = w.dtype() == DType::kE4m3 ? &Cublas::Fp8Linear : &Cublas::Linear;
      return (cublas.*linear)(x.get(), copies[copy].get(), y.get(), m, n,
                              static_cast<int>(w.dim(1)));
    };
    ABSL_ASSIGN_OR_RETURN(times.emplace_back(),
                          TimeLaunches(context.stream(), std::ssize(copies), kReplays, launch));
    ABSL_ASSIGN_OR_RETURN(const Tensor result, context.Download(y.get(), DType::kFloat16, {m, n}));
    ABSL_RETURN_IF_ERROR(CheckCublas(input, w, result));
  }
  return times;
}

absl::StatusOr<std::vector<double>> TimeCublasFp8(cuda::Context& context, const Cublas& cublas,
                                                  const Size& size) {
  const auto& [n, k, token_counts] = size;
  constexpr float kDeviation = 4;  // Few codes are subnormal, and no sum overflows float16.
  ABSL_ASSIGN_OR_RETURN(const Tensor w,
                        reference::RandomTensor(DType::kE4m3, {n, k}, 0, kDeviation));
  std::vector<Tensor> inputs;
  for (const int64_t m : token_counts) {
    ABSL_ASSIGN_OR_RETURN(inputs.emplace_back(),
                          reference::RandomTensor(DType::kE4m3, {m, k}, m, kDeviation));
  }
  return TimeCublas(context, cublas, w, inputs);
}

// Times one case.
class CaseTimer {
 public:
  CaseTimer(cuda::Gpu& gpu, Quantized matrix) : gpu_(gpu), matrix_(std::move(matrix)) {}

  absl::Status Load() {
    ABSL_ASSIGN_OR_RETURN(copies_, Copies::Of(gpu_, matrix_, ColdCopies(matrix_.size_bytes())));
    return absl::OkStatus();
  }

  absl::StatusOr<double> TimeRead() const {
    const int64_t bytes = RoundUp(matrix_.size_bytes(), 256);
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory memory,
                          gpu_.context->AllocateZeros(bytes * copies_.count()));
    return Time([&](int copy) {
      return cuda::ToStatus(StreamingRead(memory.get() + copy * bytes, bytes,
                                          gpu_.caps.limits.multiprocessors, gpu_.context->stream()),
                            "reading");
    });
  }

  absl::Status TimeGemm(const Tensor& x, const Workload& workload, Cell& cell) const {
    ABSL_ASSIGN_OR_RETURN(const GemmCall call,
                          MakeGemmCall(matrix_, x, {.out_dtype = DType::kFloat16}));
    ABSL_ASSIGN_OR_RETURN(GemmJob job, GemmJob::Create(gpu_, copies_.weights[0], call));
    const cuda::SlabMatrix& w = copies_.weights[0].slabs;
    cell.slabs_per_panel = w.slabs_per_panel;
    cell.kernel = job.kernel().name;
    cell.key = {w.layout.slab_bytes(), w.panels(), w.k_slabs, cuda::TokenClass(call.m())};
    cell.plan = job.plan();
    const reference::GemmSample sample(matrix_, call,
                                       {kCheckedElements, job.kernel().fp8_sum_inputs});
    ABSL_RETURN_IF_ERROR(job.Prepare());
    ABSL_ASSIGN_OR_RETURN(cell.gemm, TimeAndCheck(job, sample, {}));
    cell.call = cell.chained = cell.gemm;
    if (workload.swept_plans > 0) return Sweep(job, sample, workload.swept_plans, cell);
    if (workload.times_gemm_alone) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(cell.chained, TimeAndCheck(job, sample, {.chained = true}));
    if (job.prepares()) {
      ABSL_ASSIGN_OR_RETURN(cell.call, TimeAndCheck(job, sample, {.prepares = true}));
      ABSL_ASSIGN_OR_RETURN(cell.prepare, Time([&](int) { return job.Prepare(); }));
      ABSL_ASSIGN_OR_RETURN(cell.copy, TimeCopy(job.prepared_bytes()));
    }
    return absl::OkStatus();
  }

 private:
  struct Manner {
    bool prepares = false;
    bool chained = false;
  };

  absl::Status Sweep(GemmJob& job, const reference::GemmSample& sample, int most,
                     Cell& cell) const {
    if (!job.kernel().is_tiled() || job.splits_x()) return absl::OkStatus();
    int next_copy = 0;
    for (const cuda::TilePlan& plan : PlansToSweep(job.kernel(), cell.m, most)) {
      ABSL_RETURN_IF_ERROR(job.Replan(plan));
      absl::StatusOr<double> time =
          TimeBriefly(gpu_.context->stream(), copies_.count(), next_copy, cell.gemm,
                      [&](int copy) { return job.Multiply(copies_.weights[copy]); });
      ABSL_RETURN_IF_ERROR(time.ok() ? CheckAndSpoil(*gpu_.context, job.y(), sample)
                                     : time.status())
          << " under the plan " << Describe(plan);
      cell.sweep.push_back({plan, *time});
    }
    return absl::OkStatus();
  }

  // Those that the cost model expects most of. Small M must share a division, so it sweeps all.
  std::vector<cuda::TilePlan> PlansToSweep(const Kernel& kernel, int64_t m, int most) const {
    const cuda::SlabMatrix& w = copies_.weights[0].slabs;
    std::vector<cuda::TilePlan> plans = cuda::CandidatePlans(kernel, w, m, gpu_.caps.limits);
    if (m <= kMostInvariantTokens || std::ssize(plans) <= most) return plans;
    std::ranges::stable_sort(plans, {}, [&](const cuda::TilePlan& plan) {
      return cuda::EstimateMicroseconds(w, m, plan, gpu_.caps.limits);
    });
    plans.resize(most);
    return plans;
  }

  absl::StatusOr<double> Time(absl::FunctionRef<absl::Status(int)> launch) const {
    return TimeLaunches(gpu_.context->stream(), copies_.count(), kReplays, launch);
  }

  // Of a device copy that reads and writes so many bytes in all.
  absl::StatusOr<double> TimeCopy(int64_t bytes) const {
    const int64_t half = RoundUp(bytes / 2, 256);
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory memory, gpu_.context->AllocateZeros(2 * half));
    return Time([&](int) {
      return cuda::ToStatus(cudaMemcpyAsync(memory.get(), memory.get() + half, half,
                                            cudaMemcpyDeviceToDevice, gpu_.context->stream()),
                            "copying");
    });
  }

  absl::StatusOr<double> TimeAndCheck(const GemmJob& job, const reference::GemmSample& sample,
                                      const Manner& manner) const {
    const auto launch = [&](int copy) -> absl::Status {
      const cuda::PackedWeight& weight = copies_.weights[copy];
      return manner.prepares ? job.Run(weight, manner.chained)
                             : job.Multiply(weight, manner.chained);
    };
    ABSL_ASSIGN_OR_RETURN(const double time, Time(launch));
    ABSL_RETURN_IF_ERROR(CheckAndSpoil(*gpu_.context, job.y(), sample));
    return time;
  }

  cuda::Gpu& gpu_;
  Quantized matrix_;
  Copies copies_;
};

}  // namespace

absl::StatusOr<std::vector<Cell>> Measure(cuda::Gpu& gpu, const Cublas& cublas,
                                          const Workload& workload, const Size& size) {
  const auto& [n, k, token_counts] = size;
  ABSL_ASSIGN_OR_RETURN(const Tensor w,
                        reference::RandomTensor(DType::kFloat16, {n, k}, 0, kWeightDeviation));
  std::vector<Tensor> inputs;
  for (const int64_t m : token_counts) {
    ABSL_ASSIGN_OR_RETURN(inputs.emplace_back(),
                          reference::RandomTensor(DType::kFloat16, {m, k}, m));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<double> baseline,
                        workload.baseline == DType::kE4m3
                            ? TimeCublasFp8(*gpu.context, cublas, size)
                            : TimeCublas(*gpu.context, cublas, w, inputs));

  std::vector<Cell> cells;
  for (const Case& one : workload.cases) {
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const QuantizeCall plan, MakeQuantizeCall({w}, one.options));
    ABSL_ASSIGN_OR_RETURN(const auto results, cuda::Quantize(*gpu.context, plan, trace));
    const Quantized& matrix = results.front().matrix;
    CaseTimer timer(gpu, matrix);
    ABSL_RETURN_IF_ERROR(timer.Load());
    ABSL_ASSIGN_OR_RETURN(const double read, workload.swept_plans > 0 ? 0.0 : timer.TimeRead());
    for (size_t i = 0; i < inputs.size(); ++i) {
      Cell cell{.name = one.name,
                .m = inputs[i].dim(0),
                .n = n,
                .k = k,
                .weight_bytes = matrix.size_bytes(),
                .cublas = baseline[i],
                .read = read};
      ABSL_ASSIGN_OR_RETURN(const Tensor x, inputs[i].Cast(one.x_type));
      ABSL_RETURN_IF_ERROR(
          Prefixed(absl::StrCat(one.name, " with M=", cell.m, ", N=", n, ", K=", k, ": "),
                   timer.TimeGemm(x, workload, cell)));
      cells.push_back(std::move(cell));
    }
  }
  return cells;
}

}  // namespace quantd::bench
