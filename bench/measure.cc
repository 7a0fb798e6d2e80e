#include "bench/measure.h"

#include <cmath>
#include <memory>

#include "bench/probes.h"
#include "bench/timer.h"
#include "formats/status.h"
#include "kernels/cuda/gemm_job.h"
#include "kernels/quantize/cuda.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/random.h"

namespace quantd::bench {
namespace {

using cuda::GemmJob;
using cuda::GpuWeight;
using Copies = std::vector<std::unique_ptr<GpuWeight>>;

constexpr int kReplays = 7;
constexpr float kWeightDeviation = 0.02F;
constexpr int64_t kCheckedElements = 256;

// cuBLAS may add partial sums in float16, so it is held to a looser bound than our kernels.
absl::Status CheckCublas(const Tensor& x, const Tensor& w, const Tensor& y) {
  constexpr double kLargestRelativeError = 5e-3;
  const int64_t m = x.dim(0) - 1;
  const int64_t k = x.dim(1);
  double error = 0;
  double norm = 0;
  for (int64_t n = 0; n < w.dim(0); n += (w.dim(0) / kCheckedElements) | 1) {
    double sum = 0;
    for (int64_t i = 0; i < k; ++i) sum += x.FloatAt(m * k + i) * w.FloatAt(n * k + i);
    error = std::hypot(error, sum - y.FloatAt(m * w.dim(0) + n));
    norm = std::hypot(norm, sum);
  }
  if (error <= kLargestRelativeError * norm) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cuBLAS is off by a relative ", error / norm));
}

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
      return cublas.Linear(x.get(), copies[copy].get(), y.get(), m, n, static_cast<int>(w.dim(1)));
    };
    ABSL_ASSIGN_OR_RETURN(times.emplace_back(),
                          TimeLaunches(context.stream(), std::ssize(copies), kReplays, launch));
    ABSL_ASSIGN_OR_RETURN(const Tensor result, context.Download(y.get(), DType::kFloat16, {m, n}));
    ABSL_RETURN_IF_ERROR(CheckCublas(input, w, result));
  }
  return times;
}

// Times one case.
class CaseTimer {
 public:
  CaseTimer(cuda::Gpu& gpu, Quantized matrix) : gpu_(gpu), matrix_(std::move(matrix)) {}

  absl::Status Load() {
    copies_.resize(ColdCopies(matrix_.size_bytes()));
    for (auto& copy : copies_) {
      ABSL_ASSIGN_OR_RETURN(copy, GpuWeight::Load(gpu_, matrix_, std::nullopt));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<double> TimeRead() const {
    const int64_t bytes = RoundUp(matrix_.size_bytes(), 256);
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory memory,
                          gpu_.context->AllocateZeros(bytes * std::ssize(copies_)));
    return Time([&](int copy) {
      return cuda::ToStatus(StreamingRead(memory.get() + copy * bytes, bytes,
                                          gpu_.limits.multiprocessors, gpu_.context->stream()),
                            "reading");
    });
  }

  absl::Status TimeGemm(const Tensor& x, bool sweep, Cell& cell) const {
    ABSL_ASSIGN_OR_RETURN(const GemmCall call, PlanGemm(matrix_, x, {}));
    ABSL_ASSIGN_OR_RETURN(const GemmJob job, GemmJob::Create(gpu_, *copies_[0], call));
    cell.kernel = job.kernel().name;
    ABSL_ASSIGN_OR_RETURN(cell.gemm, TimeAndCheck(job, call, kReplays));
    cell.call = cell.gemm;
    if (job.prepares()) {
      const auto both = [&](int copy) -> absl::Status {
        ABSL_RETURN_IF_ERROR(job.Prepare());
        return job.Multiply(*copies_[copy], /*starts_early=*/true);
      };
      ABSL_ASSIGN_OR_RETURN(cell.call, Time(both));
      ABSL_RETURN_IF_ERROR(Check(job, call, kCheckedElements));
    }
    if (!sweep || !job.kernel().is_tiled()) return absl::OkStatus();
    for (const cuda::TilePlan& plan :
         cuda::CandidatePlans(job.kernel().mainloop, copies_[0]->slabs, call.m(), gpu_.limits)) {
      ABSL_ASSIGN_OR_RETURN(const GemmJob other, GemmJob::Create(gpu_, *copies_[0], call, plan));
      ABSL_ASSIGN_OR_RETURN(const double time, TimeAndCheck(other, call, /*replays=*/1));
      cell.sweep.push_back({plan, time});
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<double> Time(absl::FunctionRef<absl::Status(int)> launch,
                              int replays = kReplays) const {
    return TimeLaunches(gpu_.context->stream(), static_cast<int>(copies_.size()), replays, launch);
  }

  absl::StatusOr<double> TimeAndCheck(const GemmJob& job, const GemmCall& call, int replays) const {
    ABSL_RETURN_IF_ERROR(job.Prepare());
    ABSL_ASSIGN_OR_RETURN(const double time,
                          Time([&](int copy) { return job.Multiply(*copies_[copy]); }, replays));
    ABSL_RETURN_IF_ERROR(Check(job, call, kCheckedElements * replays / kReplays));
    return time;
  }

  absl::Status Check(const GemmJob& job, const GemmCall& call, int64_t elements) const {
    ABSL_ASSIGN_OR_RETURN(const Tensor y, job.Result());
    return reference::CheckGemm(matrix_, call, y, {elements, job.kernel().name});
  }

  cuda::Gpu& gpu_;
  Quantized matrix_;
  Copies copies_;
};

}  // namespace

absl::StatusOr<std::vector<Cell>> Measure(cuda::Gpu& gpu, const Cublas& cublas,
                                          const Workload& workload, int64_t n, int64_t k) {
  ABSL_ASSIGN_OR_RETURN(const Tensor w,
                        reference::RandomTensor(DType::kFloat16, {n, k}, 0, kWeightDeviation));
  std::vector<Tensor> inputs;
  for (const int64_t m : workload.token_counts) {
    ABSL_ASSIGN_OR_RETURN(inputs.emplace_back(),
                          reference::RandomTensor(DType::kFloat16, {m, k}, m));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<double> baseline,
                        TimeCublas(*gpu.context, cublas, w, inputs));

  std::vector<Cell> cells;
  for (const Case& one : workload.cases) {
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const QuantizePlan plan, PlanQuantize({w}, one.options));
    ABSL_ASSIGN_OR_RETURN(const auto results, cuda::Quantize(*gpu.context, plan, trace));
    const Quantized& matrix = results.front().matrix;
    CaseTimer timer(gpu, matrix);
    ABSL_RETURN_IF_ERROR(timer.Load());
    ABSL_ASSIGN_OR_RETURN(const double read, timer.TimeRead());
    for (size_t i = 0; i < inputs.size(); ++i) {
      Cell cell{.name = one.name,
                .m = inputs[i].dim(0),
                .n = n,
                .k = k,
                .weight_bytes = matrix.size_bytes(),
                .cublas = baseline[i],
                .read = read};
      ABSL_RETURN_IF_ERROR(
          Prefixed(absl::StrCat(one.name, " with M=", cell.m, ", N=", n, ", K=", k, ": "),
                   timer.TimeGemm(inputs[i], workload.sweep, cell)));
      cells.push_back(std::move(cell));
    }
  }
  return cells;
}

}  // namespace quantd::bench
