// Times the GPU's Quantize and Dequantize kernels beside a device copy, and the whole operations
// from and to host memory. It also times gptq on one layer. Every result must have the CPU's bits.
// docs/performance.md has the method.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "bench/timer.h"
#include "devices/cuda/quantize.h"
#include "devices/host/host_device.h"
#include "formats/status.h"
#include "kernels/cpu/gptq.h"
#include "kernels/cuda/quantize.h"
#include "kernels/reference/random.h"
#include "ops/quantize_run.h"

namespace quantd::bench {
namespace {

using cuda::ToStatus;

constexpr int kReplays = 7;
constexpr std::string_view kGptqCase = "gptq";

std::map<std::string, QuantizeOptions> Cases() {
  const auto mse = [](const SchemeSpec& scheme) {
    return QuantizeOptions{.scheme = scheme, .method = "mse"};
  };
  return {{"w4a16", {{"w4a16", 128}}},
          {"w4a16_zeros", {{"w4a16", 128, false}}},
          {"w4a16_g32", {{"w4a16", 32}}},
          {"w4a16_mse", mse({"w4a16", 128})},
          {"w4a8", {{"w4a8", 128}}},
          {"w4a8_channel", {{"w4a8", kPerChannel}}},
          {"w4afp8", {{"w4afp8", 128}}},
          {"nvfp4", {{"nvfp4"}}},
          {"nvfp4_mse", mse({"nvfp4"})},
          {"mxfp4", {{"mxfp4"}}},
          {"mxfp4_mse", mse({"mxfp4"})},
          {"w8a16", {{"w8a16", 128}}},
          {"fp8", {{"fp8", kPerChannel}}},
          {"fp8_squares", {{"fp8", kFp8BlockSize}}},
          {"w8a8", {{"w8a8"}}},
          {"w8a8_mse", mse({"w8a8"})}};
}

struct Flags {
  std::vector<std::string> cases;
  int64_t n = 21504;
  int64_t k = 8192;
  int64_t gptq_n = 14336;
  int64_t gptq_k = 4096;
  bool bfloat16 = false;
  int gpu = 0;
};

absl::Status CheckSame(const Tensor& actual, const Tensor& expected, std::string_view what) {
  if (std::ranges::equal(actual.bytes(), expected.bytes())) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(what, " differ between the GPU and the CPU"));
}

absl::Status CheckSame(const QuantizeResult& actual, const QuantizeResult& expected) {
  ABSL_RETURN_IF_ERROR(CheckSame(actual.matrix.codes, expected.matrix.codes, "codes"));
  for (const QuantizedField& field : kOptionalTensors) {
    ABSL_RETURN_IF_ERROR(CheckSame((actual.matrix.*field.member).value_or(Tensor()),
                                   (expected.matrix.*field.member).value_or(Tensor()), field.name));
  }
  const bool same = actual.loss.relative_rms_error == expected.loss.relative_rms_error &&
                    actual.loss.max_abs_error == expected.loss.max_abs_error;
  return same ? absl::OkStatus() : absl::InternalError("losses differ between the GPU and the CPU");
}

class Bench {
 public:
  Bench(cuda::Context& context, Tensor source) : context_(context), source_(std::move(source)) {}

  // In bytes a microsecond, counting those read and those written.
  absl::StatusOr<double> CopyRate() {
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory from, context_.Upload(source_.bytes()));
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory to, context_.Allocate(source_.size_bytes()));
    ABSL_ASSIGN_OR_RETURN(const double time, Time([&] {
                            return cudaMemcpyAsync(to.get(), from.get(), source_.size_bytes(),
                                                   cudaMemcpyDeviceToDevice, context_.stream());
                          }));
    return 2 * static_cast<double>(source_.size_bytes()) / time;
  }

  // A line of the table.
  absl::StatusOr<std::string> Measure(const QuantizeOptions& options, double copy_rate) {
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const QuantizeCall plan, MakeQuantizeCall({source_}, options));
    ABSL_ASSIGN_OR_RETURN(const std::vector<QuantizeResult> on_cpu, cpu_->Quantize(plan, trace));
    const QuantizeResult& expected = on_cpu.front();
    const Quantized& matrix = expected.matrix;
    ABSL_ASSIGN_OR_RETURN(const Tensor decoded, cpu_->Dequantize(matrix, source_.dtype(), trace));

    ABSL_ASSIGN_OR_RETURN(const double quantize, TimeQuantize(plan, expected));
    ABSL_ASSIGN_OR_RETURN(const double dequantize, TimeDequantize(matrix, decoded));
    ABSL_ASSIGN_OR_RETURN(
        const double quantize_rate,
        HostRate([&] { return cuda::Quantize(context_, plan, trace); },
                 [&](const auto& results) { return CheckSame(results.front(), expected); }));
    ABSL_ASSIGN_OR_RETURN(
        const double dequantize_rate,
        HostRate([&] { return cuda::Dequantize(context_, matrix, source_.dtype(), trace); },
                 [&](const Tensor& weights) { return CheckSame(weights, decoded, "weights"); }));
    const double floor =
        static_cast<double>(source_.size_bytes() + matrix.size_bytes()) / copy_rate;
    return absl::StrFormat("%8.1f %5.0f%% %10.1f %5.0f%% %12.1f %12.1f", quantize,
                           100 * floor / quantize, dequantize, 100 * floor / dequantize,
                           quantize_rate, dequantize_rate);
  }

 private:
  // In microseconds. At the default size one copy of the data is several times the L2 cache.
  absl::StatusOr<double> Time(absl::FunctionRef<cudaError_t()> launch) {
    return TimeLaunches(context_.stream(), /*copies=*/1, kReplays,
                        [&](int /*copy*/) { return ToStatus(launch(), "launching"); });
  }

  absl::StatusOr<double> TimeQuantize(const QuantizeCall& plan, const QuantizeResult& expected) {
    double time = 0;
    const auto round = [&](RoundingJob job) -> absl::Status {
      const Quantized& matrix = expected.matrix;
      cuda::Arena memory;
      std::vector<std::pair<std::span<std::byte>, void*>> outputs;
      absl::Status status;
      const auto mirror = [&]<typename T>(T*& array, int64_t size_bytes) {
        if (array == nullptr) return;
        const absl::StatusOr<T*> copy = memory.Keep<T>(context_.AllocateZeros(size_bytes));
        status.Update(copy.status());
        const std::span to(reinterpret_cast<std::byte*>(array), size_bytes);
        outputs.emplace_back(to, array = copy.value_or(nullptr));
      };
      mirror(job.codes, matrix.codes.size_bytes());
      mirror(job.scales, job.n * job.groups() * SizeOf(job.setting.scale_type));
      mirror(job.zeros, matrix.zeros.value_or(Tensor()).size_bytes());
      mirror(job.offsets, matrix.offsets.value_or(Tensor()).size_bytes());
      mirror(job.channel_scales, matrix.channel_scales.value_or(Tensor()).size_bytes());
      mirror(job.losses, job.n * int64_t{sizeof(RowLoss)});
      ABSL_RETURN_IF_ERROR(status);
      if (const std::optional<Tensor>& shared = plan.sources.front().shared_largest) {
        ABSL_ASSIGN_OR_RETURN(job.shared_largest,
                              memory.Keep<float>(context_.Upload(shared->bytes())));
      }
      ABSL_ASSIGN_OR_RETURN(job.source, memory.Keep(context_.Upload(source_.bytes())));
      ABSL_ASSIGN_OR_RETURN(
          void* scratch,
          memory.Keep(context_.Allocate(cuda::RoundingScratchBytes(job.n, job.groups()))));
      ABSL_ASSIGN_OR_RETURN(
          time, Time([&] { return cuda::LaunchRounding(job, scratch, context_.stream()); }));
      for (const auto& [to, from] : outputs) status.Update(context_.CopyOut(to, from));
      status.Update(context_.Wait());
      return status;
    };
    ABSL_ASSIGN_OR_RETURN(const std::vector<QuantizeResult> results,
                          RunQuantize(plan, round, HostGptq()));
    ABSL_RETURN_IF_ERROR(CheckSame(results.front(), expected));
    return time;
  }

  absl::StatusOr<double> TimeDequantize(const Quantized& matrix, const Tensor& expected) {
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMatrix w, context_.Upload(matrix));
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory out,
                          context_.AllocateZeros(expected.size_bytes()));
    ABSL_ASSIGN_OR_RETURN(const double time, Time([&] {
                            return cuda::LaunchDequantize(w.view, expected.dtype(), out.get(),
                                                          context_.stream());
                          }));
    ABSL_ASSIGN_OR_RETURN(const Tensor weights,
                          context_.Download(out.get(), expected.dtype(), expected.shape()));
    ABSL_RETURN_IF_ERROR(CheckSame(weights, expected, "weights"));
    return time;
  }

  // In GB of the source a second: the second of two runs.
  template <typename Operation, typename Check>
  absl::StatusOr<double> HostRate(const Operation& operation, const Check& check) {
    ABSL_RETURN_IF_ERROR(operation().status());
    const auto start = std::chrono::steady_clock::now();
    ABSL_ASSIGN_OR_RETURN(const auto result, operation());
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    ABSL_RETURN_IF_ERROR(check(result));
    return 1e-9 * static_cast<double>(source_.size_bytes()) / time.count();
  }

  cuda::Context& context_;
  Tensor source_;
  std::unique_ptr<Device> cpu_ = MakeCpuDevice();
};

// Dense and positive definite, with a diagonal in no order.
absl::StatusOr<Tensor> SampleHessian(int64_t k) {
  ABSL_ASSIGN_OR_RETURN(Tensor hessian, Tensor::Zeros(DType::kFloat32, {k, k}));
  auto* entry = hessian.mutable_data<float>();
  for (int64_t i = 0; i < k; ++i) {
    for (int64_t j = 0; j < k; ++j) {
      *entry++ = static_cast<float>((8 + i * 7 % 13) * (8 + j * 7 % 13)) /
                 static_cast<float>(1 + std::abs(i - j));
    }
  }
  return hessian;
}

// One run on each device, from the request in host memory to the result there.
absl::StatusOr<std::string> MeasureGptq(cuda::Context& context, DType dtype, int64_t n, int64_t k) {
  using Clock = std::chrono::steady_clock;
  ABSL_ASSIGN_OR_RETURN(const Tensor source,
                        reference::RandomTensor(dtype, {n, k}, /*seed=*/1, 0.02F));
  QuantizeOptions options{.scheme = {"w4a16", 128}, .method = "gptq"};
  ABSL_ASSIGN_OR_RETURN(options.hessian, SampleHessian(k));
  Trace trace;
  const Clock::time_point start = Clock::now();
  ABSL_ASSIGN_OR_RETURN(const QuantizeCall plan, MakeQuantizeCall({source}, options));
  ABSL_ASSIGN_OR_RETURN(const std::vector<QuantizeResult> actual,
                        cuda::Quantize(context, plan, trace));
  const std::chrono::duration<double> time = Clock::now() - start;
  Trace cpu_trace;
  ABSL_ASSIGN_OR_RETURN(const std::vector<QuantizeResult> expected,
                        MakeCpuDevice()->Quantize(plan, cpu_trace));
  ABSL_RETURN_IF_ERROR(CheckSame(actual.front(), expected.front()));
  if (!actual.front().note.empty()) return absl::InternalError(actual.front().note);
  return absl::StrFormat("w4a16 from %s: %.3f s host to host, %.3f s in kernels; %.3f s on the CPU",
                         source.Describe(), time.count(), trace.kernel_seconds,
                         cpu_trace.kernel_seconds);
}

absl::Status Run(const Flags& flags) {
  cudaDeviceProp properties{};
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaGetDeviceProperties(&properties, flags.gpu), "finding the GPU"));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<cuda::Context> context,
                        cuda::Context::Create(flags.gpu, /*with_pool=*/true));
  ABSL_RETURN_IF_ERROR(context->KeepBlocks());
  const DType dtype = flags.bfloat16 ? DType::kBFloat16 : DType::kFloat16;
  ABSL_ASSIGN_OR_RETURN(const Tensor source,
                        reference::RandomTensor(dtype, {flags.n, flags.k}, /*seed=*/1, 0.02F));
  Bench bench(*context, source);
  ABSL_ASSIGN_OR_RETURN(const double copy_rate, bench.CopyRate());
  std::cout << absl::StrFormat("%s, %s; a device copy moves %.2f TB/s\n\n", properties.name,
                               source.Describe(), 1e-6 * copy_rate)
            << "                 kernels: us, and share of a copy    host to host: GB/s\n"
            << "scheme               quantize        dequantize     quantize   dequantize\n";
  for (const std::string& name : flags.cases) {
    const absl::StatusOr<std::string> line =
        name == kGptqCase ? MeasureGptq(*context, dtype, flags.gptq_n, flags.gptq_k)
                          : bench.Measure(Cases().at(name), copy_rate);
    ABSL_RETURN_IF_ERROR(Prefixed(name + ": ", line.status()));
    std::cout << absl::StrFormat("%-14s%s\n", name, *line) << std::flush;
  }
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  Flags flags;
  for (const auto& [name, options] : Cases()) flags.cases.push_back(name);
  flags.cases.emplace_back(kGptqCase);
  CLI::App app("Times Quantize and Dequantize on a GPU, checking every result against the CPU.");
  app.option_defaults()->always_capture_default()->delimiter(',');
  app.add_option("--cases", flags.cases, "What to time")->check(CLI::IsMember(flags.cases));
  app.add_option("--n", flags.n, "Rows")->check(CLI::PositiveNumber);
  app.add_option("--k", flags.k, "Inputs")->check(CLI::PositiveNumber);
  app.add_option("--gptq-n", flags.gptq_n, "Rows for gptq")->check(CLI::PositiveNumber);
  app.add_option("--gptq-k", flags.gptq_k, "Inputs for gptq")->check(CLI::PositiveNumber);
  app.add_flag("--bfloat16", flags.bfloat16, "In place of float16");
  app.add_option("--gpu", flags.gpu, "The GPU's number")->check(CLI::NonNegativeNumber);
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = Run(flags);
  if (!status.ok()) std::cerr << "quantd_convert_bench: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace quantd::bench

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws here only if the options above clash.
int main(int argc, char** argv) { return quantd::bench::Main(argc, argv); }
