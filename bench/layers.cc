#include "bench/layers.h"

#include <array>
#include <cmath>
#include <vector>

#include "absl/strings/str_format.h"
#include "bench/checks.h"
#include "bench/timer.h"
#include "devices/cuda/gemm_job.h"
#include "devices/cuda/gpu_weight.h"
#include "devices/cuda/quantize.h"
#include "formats/status.h"
#include "kernels/reference/random.h"

namespace quantd::bench {
namespace {

constexpr int kTokens = 64 * 32;
constexpr std::array kWidths = {8192, 21504, 8192, 21504, 8192};
constexpr int kLayers = kWidths.size() - 1;

// The layers together are far larger than L2, so one copy of each is cold enough.
absl::StatusOr<double> TimeModel(cuda::Context& context,
                                 absl::FunctionRef<absl::Status(int)> layer) {
  return TimeLaunches(context.stream(), /*copies=*/1, kReplays, [&](int) -> absl::Status {
    for (int i = 0; i < kLayers; ++i) ABSL_RETURN_IF_ERROR(layer(i));
    return absl::OkStatus();
  });
}

absl::StatusOr<double> TimeCublas(cuda::Context& context, const Cublas& cublas,
                                  const std::vector<Tensor>& weights, Tensor x) {
  std::array<cuda::DeviceMemory, kLayers> w;
  std::array<cuda::DeviceMemory, kLayers + 1> values;
  ABSL_ASSIGN_OR_RETURN(values[0], context.Upload(x.bytes()));
  for (int i = 0; i < kLayers; ++i) {
    ABSL_ASSIGN_OR_RETURN(w.at(i), context.Upload(weights[i].bytes()));
    ABSL_ASSIGN_OR_RETURN(values.at(i + 1),
                          context.AllocateZeros(int64_t{2} * kTokens * kWidths.at(i + 1)));
  }
  const auto layer = [&](int i) {
    return cublas.Linear(values.at(i).get(), w.at(i).get(), values.at(i + 1).get(), kTokens,
                         kWidths.at(i + 1), kWidths.at(i));
  };
  ABSL_ASSIGN_OR_RETURN(const double time, TimeModel(context, layer));
  for (int i = 0; i < kLayers; ++i) {
    ABSL_ASSIGN_OR_RETURN(const Tensor y, context.Download(values.at(i + 1).get(), DType::kFloat16,
                                                           {kTokens, kWidths.at(i + 1)}));
    ABSL_RETURN_IF_ERROR(CheckCublas(x, weights[i], y));
    x = y;
  }
  return time;
}

// Each layer's input is what the one before it gave in a first, untimed pass.
absl::StatusOr<double> TimeOurs(cuda::Gpu& gpu, const std::vector<Tensor>& weights, Tensor x,
                                int group_size) {
  std::vector<std::unique_ptr<cuda::GpuWeight>> resident;
  std::vector<cuda::GemmJob> jobs;
  std::vector<reference::GemmSample> samples;
  const auto layer = [&](int i) -> absl::Status {
    ABSL_RETURN_IF_ERROR(jobs[i].Prepare());
    return jobs[i].Multiply(*resident[i], /*pdl=*/true);
  };
  for (int i = 0; i < kLayers; ++i) {
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const auto plan, MakeQuantizeCall({weights[i]}, {{"w4a8", group_size}}));
    ABSL_ASSIGN_OR_RETURN(const auto results, cuda::Quantize(*gpu.context, plan, trace));
    const Quantized& matrix = results.front().matrix;
    ABSL_ASSIGN_OR_RETURN(resident.emplace_back(), cuda::GpuWeight::Load(gpu, matrix, {}));
    ABSL_ASSIGN_OR_RETURN(const GemmCall call, MakeGemmCall(matrix, x, {}));
    ABSL_ASSIGN_OR_RETURN(cuda::GemmJob job, cuda::GemmJob::Create(gpu, *resident[i], call));
    samples.emplace_back(matrix, call,
                         reference::CheckOptions{kCheckedElements, job.kernel().fp8_sum_inputs});
    jobs.push_back(std::move(job));
    ABSL_RETURN_IF_ERROR(layer(i));
    ABSL_ASSIGN_OR_RETURN(x, jobs[i].Result());
    ABSL_RETURN_IF_ERROR(CheckAndSpoil(*gpu.context, jobs[i].y(), samples[i]));
  }
  ABSL_ASSIGN_OR_RETURN(const double time, TimeModel(*gpu.context, layer));
  for (int i = 0; i < kLayers; ++i) {
    ABSL_RETURN_IF_ERROR(CheckAndSpoil(*gpu.context, jobs[i].y(), samples[i]));
  }
  return time;
}

}  // namespace

absl::StatusOr<std::string> MeasureLayers(cuda::Gpu& gpu, const Cublas& cublas) {
  std::vector<Tensor> weights;
  for (int i = 0; i < kLayers; ++i) {
    const float deviation = 1 / std::sqrt(static_cast<float>(kWidths.at(i)));
    ABSL_ASSIGN_OR_RETURN(
        weights.emplace_back(),
        reference::RandomTensor(DType::kFloat16, {kWidths.at(i + 1), kWidths.at(i)}, i, deviation));
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor x,
                        reference::RandomTensor(DType::kFloat16, {kTokens, kWidths[0]}, kLayers));
  ABSL_ASSIGN_OR_RETURN(const double baseline, TimeCublas(*gpu.context, cublas, weights, x));
  std::string report = absl::StrFormat("%s, four layers on %d tokens: cuBLAS float16 %.0f us\n",
                                       gpu.caps.model, kTokens, baseline);
  for (const int group_size : {kPerChannel, 128}) {
    ABSL_ASSIGN_OR_RETURN(const double time, TimeOurs(gpu, weights, x, group_size));
    absl::StrAppendFormat(&report, "w4a8 %s: %.0f us, %.2f of cuBLAS's time\n",
                          group_size == kPerChannel ? "per channel" : "in groups of 128", time,
                          time / baseline);
  }
  return report;
}

}  // namespace quantd::bench
