#include "kernels/quantize/cuda.h"

#include <algorithm>
#include <span>
#include <utility>

#include "formats/stack.h"
#include "formats/status.h"
#include "kernels/quantize/launch.h"
#include "kernels/quantize/run.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kBandBytes = int64_t{32} << 20;  // Of the weights as floats.

int64_t BandRowsOf(int64_t n, int64_t k, DType dtype) {
  // Short rows carry a loss each that may outweigh them.
  return BandRows(n, k * SizeOf(dtype) + int64_t{sizeof(RowLoss)}, kBandBytes);
}

int64_t CodeRowBytes(const RoundingJob& job) {
  return CeilDiv(job.k * CodeBits(job.setting.scheme.preset), 8);
}

// Some rows of a job, with copies of its arrays in device memory.
class Band {
 public:
  Band(Context& context, const RoundingJob& job, int64_t first_row, int64_t rows)
      : context_(context), job_(job), first_row_(first_row) {
    const rules::Setting& setting = job.setting;
    const int64_t groups = job.groups();
    job_.n = rows;
    const int64_t source_row_bytes = job.k * SizeOf(setting.source_type);
    Input(job_.source, first_row * source_row_bytes, rows * source_row_bytes);
    Input(job_.g_idx, 0, job.k * int64_t{sizeof(int32_t)});
    Input(job_.members, 0, job.k * int64_t{sizeof(int32_t)});
    Input(job_.group_starts, 0, (groups + 1) * int64_t{sizeof(int32_t)});
    if (const int side = setting.scheme.block_size; side != 0) {
      Input(job_.pruned_blocks, first_row / side * (job.k / side), rows / side * (job.k / side));
    }
    const int64_t shared_row_bytes = groups * int64_t{sizeof(float)};
    Input(job_.shared_largest, first_row / kFp8BlockSize * shared_row_bytes,
          CeilDiv(rows, kFp8BlockSize) * shared_row_bytes);
    Output(job_.codes, CodeRowBytes(job));
    Output(job_.scales, groups * SizeOf(setting.scale_type));
    Output(job_.zeros, groups);
    Output(job_.offsets, groups * int64_t{sizeof(uint16_t)});
    Output(job_.channel_scales, sizeof(float));
    Output(job_.losses, sizeof(RowLoss));
    scratch_ = Hold(context_.Allocate(RoundingScratchBytes(rows, groups)));
  }

  // Enqueues the rest of the work.
  absl::Status Round() {
    ABSL_RETURN_IF_ERROR(status_);
    context_.Enter(Stage::kKernel);
    ABSL_RETURN_IF_ERROR(ToStatus(LaunchRounding(job_, scratch_, context_.stream()), "quantizing"));
    context_.Enter(Stage::kCopyOut);
    for (const auto& [to, from] : outputs_) {
      ABSL_RETURN_IF_ERROR(context_.CopyOut(to, from));
    }
    context_.Enter(Stage::kCopyIn);
    return absl::OkStatus();
  }

 private:
  template <typename T>
  void Input(const T*& array, int64_t offset_bytes, int64_t size_bytes) {
    if (array == nullptr) return;
    const std::span bytes(reinterpret_cast<const std::byte*>(array) + offset_bytes, size_bytes);
    array = static_cast<const T*>(Hold(context_.Upload(bytes)));
  }

  template <typename T>
  void Output(T*& array, int64_t row_bytes) {
    if (array == nullptr) return;
    const std::span to(reinterpret_cast<std::byte*>(array) + first_row_ * row_bytes,
                       job_.n * row_bytes);
    array = static_cast<T*>(Hold(context_.Allocate(job_.n * row_bytes)));
    outputs_.emplace_back(to, array);
  }

  void* Hold(absl::StatusOr<DeviceMemory> memory) {
    status_.Update(memory.status());
    return memory_.Keep(std::move(memory)).value_or(nullptr);
  }

  Context& context_;
  RoundingJob job_;
  int64_t first_row_;
  void* scratch_ = nullptr;
  absl::Status status_;
  Arena memory_;
  std::vector<std::pair<std::span<std::byte>, const void*>> outputs_;
};

absl::Status Round(Context& context, const RoundingJob& job, Trace& trace) {
  ABSL_RETURN_IF_ERROR(context.Begin());
  TouchPages({static_cast<std::byte*>(job.codes), static_cast<size_t>(job.n * CodeRowBytes(job))});
  const int64_t rows = BandRowsOf(job.n, job.k, job.setting.source_type);
  for (int64_t first = 0; first < job.n; first += rows) {
    ABSL_RETURN_IF_ERROR(Band(context, job, first, std::min(rows, job.n - first)).Round());
  }
  return context.Finish(trace);
}

}  // namespace

int64_t QuantizeBytes(const QuantizePlan& plan) {
  int64_t most = 0;
  for (const SourcePlan& source : plan.sources) {
    const int64_t k = source.source.dim(1);
    const DType dtype = source.source.dtype();
    const int64_t rows = BandRowsOf(source.source.dim(0), k, dtype);
    int64_t bytes = rows * (k * SizeOf(dtype) + RoundedRowBytes(source)) +
                    RoundingScratchBytes(rows, GroupCount(source.setting.scheme, k));
    if (source.act_order) bytes += 3 * source.act_order->g_idx.size_bytes() + 8;
    if (source.pruned_blocks) bytes += source.pruned_blocks->size_bytes();
    if (source.shared_largest) bytes += source.shared_largest->size_bytes();
    most = std::max(most, bytes);
  }
  return most;
}

int64_t DequantizeBytes(const Quantized& matrix, DType dtype) {
  const int64_t rows = BandRowsOf(matrix.n, matrix.k, dtype);
  return LargestSliceBytes(matrix, rows) + rows * matrix.k * SizeOf(dtype);
}

absl::StatusOr<std::vector<QuantizeResult>> Quantize(Context& context, const QuantizePlan& plan,
                                                     Trace& trace) {
  trace.kernel = "cuda_quantize";
  return RunQuantize(plan, [&](const RoundingJob& job) { return Round(context, job, trace); });
}

absl::StatusOr<Tensor> Dequantize(Context& context, const Quantized& matrix, DType dtype,
                                  Trace& trace) {
  trace.kernel = "cuda_dequantize";
  ABSL_ASSIGN_OR_RETURN(Tensor result, Tensor::Zeros(dtype, {matrix.n, matrix.k}));
  ABSL_RETURN_IF_ERROR(context.Begin());
  TouchPages({result.mutable_data<std::byte>(), result.bytes().size()});
  const int64_t rows = BandRowsOf(matrix.n, matrix.k, dtype);
  const int64_t row_bytes = matrix.k * SizeOf(dtype);
  for (int64_t first = 0; first < matrix.n; first += rows) {
    ABSL_ASSIGN_OR_RETURN(const Quantized band,
                          SliceRows(matrix, first, std::min(rows, matrix.n - first)));
    ABSL_ASSIGN_OR_RETURN(const DeviceMatrix w, context.Upload(band));
    ABSL_ASSIGN_OR_RETURN(const DeviceMemory out, context.Allocate(band.n * row_bytes));
    context.Enter(Stage::kKernel);
    ABSL_RETURN_IF_ERROR(
        ToStatus(LaunchDequantize(w.view, dtype, out.get(), context.stream()), "dequantizing"));
    context.Enter(Stage::kCopyOut);
    const std::span to(result.mutable_data<std::byte>() + first * row_bytes, band.n * row_bytes);
    ABSL_RETURN_IF_ERROR(context.CopyOut(to, out.get()));
    context.Enter(Stage::kCopyIn);
  }
  ABSL_RETURN_IF_ERROR(context.Finish(trace));
  return result;
}

}  // namespace quantd::cuda
