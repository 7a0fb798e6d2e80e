#include "devices/cuda/quantize.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "formats/parallel.h"
#include "formats/placement.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "kernels/cuda/quantize.h"
#include "kernels/cuda/quantize/gptq.h"
#include "ops/quantize_run.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kBandBytes = int64_t{32} << 20;  // Of the weights as floats.

int64_t BandRowsOf(int64_t n, int64_t k, DType dtype) {
  // Short rows carry a loss each that may outweigh them.
  return BandRows(n, k * SizeOf(dtype) + int64_t{sizeof(RowLoss)}, kBandBytes);
}

// How some method takes the rows of a source.
struct Banding {
  int64_t rows = 0;
  int64_t scratch_bytes = 0;
};

Banding PlainBanding(int64_t n, int64_t k, const rules::Setting& setting) {
  const int64_t rows = BandRowsOf(n, k, setting.source_type);
  return {rows, RoundingScratchBytes(rows, GroupCount(setting.scheme, k))};
}

// A band takes its inputs one after another however few its rows are, so these bands are larger.
Banding GptqBanding(int64_t n, int64_t k, const rules::Setting& setting) {
  const int64_t rows =
      BandRows(n, RoundUp(k, kSquareSide) * int64_t{sizeof(float)}, 4 * kBandBytes);
  return {rows, GptqBandBytes(rows, k, GroupCount(setting.scheme, k))};
}

// Enqueues the kernels of a job in device memory.
using BandKernels = absl::FunctionRef<absl::Status(const RoundingJob& job, void* scratch)>;

int64_t CodeRowBytes(const RoundingJob& job) {
  return CeilDiv(job.k * CodeBits(job.setting.scheme.preset), 8);
}

// Device memory for the floats of bands. If there are several, they take turns in two blocks, so
// that one is copied beside the other's kernels.
class FloatBlocks {
 public:
  static int64_t SizeBytes(int64_t n, int64_t band_rows, int64_t row_bytes) {
    return (band_rows < n ? 2 : 1) * band_rows * row_bytes;
  }

  FloatBlocks(int64_t n, int64_t band_rows) : band_rows_(band_rows), has_two_(band_rows < n) {}

  absl::Status Allocate(Context& context, int64_t row_bytes) {
    ABSL_ASSIGN_OR_RETURN(blocks_[0], context.Allocate(band_rows_ * row_bytes));
    if (!has_two_) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(blocks_[1], context.Allocate(band_rows_ * row_bytes));
    return context.Wait();  // From here on, other streams can use them.
  }

  Order order() const { return has_two_ ? Order::kAside : Order::kInTurn; }
  std::byte* Of(int64_t first_row) const { return blocks_[first_row / band_rows_ % 2].get(); }

 private:
  int64_t band_rows_;
  bool has_two_;
  std::array<DeviceMemory, 2> blocks_;
};

// Some rows of a job, with copies of its arrays in device memory. `source` is one already.
class Band {
 public:
  Band(Context& context, const RoundingJob& job, int64_t first_row, int64_t rows,
       const void* source)
      : context_(context), job_(job), first_row_(first_row) {
    const rules::Setting& setting = job.setting;
    const int64_t groups = job.groups();
    job_.n = rows;
    job_.source = source;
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
  }

  // Enqueues the rest of the work.
  absl::Status Round(int64_t scratch_bytes, BandKernels kernels) {
    void* scratch = Hold(context_.Allocate(scratch_bytes));
    ABSL_RETURN_IF_ERROR(status_);
    context_.Enter(Stage::kKernel);
    ABSL_RETURN_IF_ERROR(kernels(job_, scratch));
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
  absl::Status status_;
  Arena memory_;
  std::vector<std::pair<std::span<std::byte>, const void*>> outputs_;
};

absl::Status EnqueueRounding(Context& context, const RoundingJob& job, Banding banding,
                             BandKernels kernels, FloatBlocks& sources) {
  const int64_t row_bytes = job.k * SizeOf(job.setting.source_type);
  ABSL_RETURN_IF_ERROR(sources.Allocate(context, row_bytes));
  for (int64_t first = 0; first < job.n; first += banding.rows) {
    const int64_t rows = std::min(banding.rows, job.n - first);
    const std::span from(static_cast<const std::byte*>(job.source) + first * row_bytes,
                         rows * row_bytes);
    ABSL_RETURN_IF_ERROR(context.CopyIn(sources.Of(first), from, sources.order()));
    // The next copy overwrites the band before this one.
    ABSL_RETURN_IF_ERROR(first > 0 ? context.Wait() : absl::OkStatus());
    ABSL_RETURN_IF_ERROR(
        Band(context, job, first, rows, sources.Of(first)).Round(banding.scratch_bytes, kernels));
  }
  return absl::OkStatus();
}

absl::Status RoundInBands(Context& context, const RoundingJob& job, Banding banding,
                          BandKernels kernels, Trace& trace) {
  ABSL_RETURN_IF_ERROR(context.Begin());
  TouchPages({static_cast<std::byte*>(job.codes), static_cast<size_t>(job.n * CodeRowBytes(job))});
  FloatBlocks sources(job.n, banding.rows);
  absl::Status status = EnqueueRounding(context, job, banding, kernels, sources);
  status.Update(context.Finish(trace));  // Also after a failure, since copies may be under way.
  return status;
}

// Keeps the factors in device memory. The Hessian passes through in strips.
class GpuGptq final : public Gptq {
 public:
  GpuGptq(Context& context, Trace& trace) : context_(context), trace_(trace) {}

  // What Allocate takes.
  static int64_t SizeBytes(const Tensor& hessian) {
    constexpr int64_t kBytesPerPlace = 3 * sizeof(float);  // An input, a root and an importance.
    const int64_t k = hessian.dim(0);
    return TriangleBytes(k) + StripBytes(hessian) + RoundUp(k, kSquareSide) * kBytesPerPlace +
           int64_t{sizeof(int32_t)};
  }

  absl::Status Round(const RoundingJob& job) override {
    const auto kernels = [this](const RoundingJob& band, void* scratch) {
      return Enqueue(band, scratch);
    };
    return RoundInBands(context_, job, GptqBanding(job.n, job.k, job.setting), kernels, trace_);
  }

 private:
  static int64_t TriangleBytes(int64_t k) {
    return TriangleIndex(CeilDiv(k, kSquareSide), 0) * int64_t{sizeof(Square)};
  }

  static int64_t StripBytes(const Tensor& hessian) {
    return kSquareSide * hessian.dim(1) * SizeOf(hessian.dtype());
  }

  absl::Status Allocate(const Calibration& calibration) {
    inputs_.assign(calibration.order.rbegin(), calibration.order.rend());
    feedback_.k = std::ssize(inputs_);
    const int64_t floats_bytes = RoundUp(feedback_.k, kSquareSide) * int64_t{sizeof(float)};
    ABSL_ASSIGN_OR_RETURN(
        feedback_.inputs,
        memory_.Keep<int32_t>(context_.Upload(std::as_bytes(std::span(inputs_)))));
    ABSL_ASSIGN_OR_RETURN(feedback_.triangle,
                          memory_.Keep<Square>(context_.Allocate(TriangleBytes(feedback_.k))));
    ABSL_ASSIGN_OR_RETURN(feedback_.roots, memory_.Keep<float>(context_.Allocate(floats_bytes)));
    ABSL_ASSIGN_OR_RETURN(feedback_.importance,
                          memory_.Keep<float>(context_.Allocate(floats_bytes)));
    ABSL_ASSIGN_OR_RETURN(feedback_.failed,
                          memory_.Keep<int32_t>(context_.Allocate(sizeof(int32_t))));
    ABSL_ASSIGN_OR_RETURN(strip_, memory_.Keep(context_.Allocate(StripBytes(calibration.hessian))));
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Factor(const Calibration& calibration, double unit,
                              double damping) override {
    constexpr std::string_view kDoing = "factoring the hessian";
    const Tensor& hessian = calibration.hessian;
    ABSL_RETURN_IF_ERROR(context_.Begin());
    if (strip_ == nullptr) {
      ABSL_RETURN_IF_ERROR(Allocate(calibration));
    }
    context_.Enter(Stage::kKernel);  // With the copies of the strips, which lie between kernels.
    cudaStream_t stream = context_.stream();
    ABSL_RETURN_IF_ERROR(ToStatus(
        cudaMemsetAsync(feedback_.triangle, 0, TriangleBytes(feedback_.k), stream), kDoing));
    ABSL_RETURN_IF_ERROR(
        ToStatus(cudaMemsetAsync(feedback_.failed, 0, sizeof(int32_t), stream), kDoing));
    std::vector<std::byte> room(StripBytes(hessian));
    for (int64_t column = 0; column < feedback_.squares(); ++column) {
      ABSL_RETURN_IF_ERROR(context_.CopyIn(strip_, GatherStrip(hessian, column, room)));
      const HessianStrip strip{column, strip_, hessian.dtype(), unit, damping};
      ABSL_RETURN_IF_ERROR(ToStatus(LaunchFactorColumn(feedback_, strip, stream), kDoing));
      ABSL_RETURN_IF_ERROR(Pace(column));
    }
    ABSL_RETURN_IF_ERROR(ToStatus(LaunchNormalize(feedback_, stream), kDoing));
    context_.Enter(Stage::kCopyOut);
    ABSL_ASSIGN_OR_RETURN(const Tensor failed,
                          context_.Download(feedback_.failed, DType::kInt32, {1}));
    ABSL_RETURN_IF_ERROR(context_.Finish(trace_));
    return *failed.data<int32_t>() == 0;
  }

  // Puts HessianStrip::rows at the start of `room`.
  std::span<const std::byte> GatherStrip(const Tensor& hessian, int64_t column,
                                         std::span<std::byte> room) const {
    const int64_t first = column * kSquareSide;
    const int64_t pointers = std::min<int64_t>(kSquareSide, feedback_.k - first);
    const int64_t row_bytes = feedback_.k * SizeOf(hessian.dtype());
    ParallelFor(pointers, feedback_.k, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) {
        std::ranges::copy(hessian.bytes().subspan(inputs_[first + j] * row_bytes, row_bytes),
                          &room[j * row_bytes]);
      }
    });
    return room.first(pointers * row_bytes);
  }

  absl::Status Enqueue(const RoundingJob& band, void* scratch) {
    constexpr std::string_view kDoing = "quantizing";
    cudaStream_t stream = context_.stream();
    ABSL_RETURN_IF_ERROR(ToStatus(LaunchGptqFit(band, feedback_, scratch, stream), kDoing));
    for (int64_t square = feedback_.squares() - 1; square >= 0; --square) {
      ABSL_RETURN_IF_ERROR(
          ToStatus(LaunchGptqSquare(band, feedback_, square, scratch, stream), kDoing));
      ABSL_RETURN_IF_ERROR(Pace(square));
    }
    return ToStatus(LaunchGptqStore(band, scratch, stream), kDoing);
  }

  // Waits at every so many squares, so that no launch blocks inside the driver, which the other
  // stream needs too, for want of room in its queue.
  absl::Status Pace(int64_t square) {
    constexpr int64_t kMostQueued = 64;
    return (square + 1) % kMostQueued == 0 ? context_.Wait() : absl::OkStatus();
  }

  Context& context_;
  Trace& trace_;
  std::vector<int32_t> inputs_;  // As Feedback::inputs.
  Arena memory_;
  FeedbackView feedback_;
  void* strip_ = nullptr;
};

// The device memory of a Band.
int64_t BandBytes(const QuantizeSource& source, Banding banding) {
  const int64_t source_row_bytes = source.weights.dim(1) * SizeOf(source.weights.dtype());
  int64_t bytes = FloatBlocks::SizeBytes(source.weights.dim(0), banding.rows, source_row_bytes) +
                  banding.rows * RoundedRowBytes(source) + banding.scratch_bytes;
  if (source.act_order) bytes += 3 * source.act_order->g_idx.size_bytes() + 8;
  if (source.pruned_blocks) bytes += source.pruned_blocks->size_bytes();
  if (source.shared_largest) bytes += source.shared_largest->size_bytes();
  return bytes;
}

absl::Status EnqueueDecoding(Context& context, const Quantized& matrix, int64_t band_rows,
                             FloatBlocks& blocks, Tensor& result, Trace& trace) {
  const int64_t row_bytes = matrix.k * SizeOf(result.dtype());
  ABSL_RETURN_IF_ERROR(blocks.Allocate(context, row_bytes));
  for (int64_t first = 0; first < matrix.n; first += band_rows) {
    ABSL_ASSIGN_OR_RETURN(const Quantized band,
                          SliceRows(matrix, first, std::min(band_rows, matrix.n - first)));
    ABSL_ASSIGN_OR_RETURN(const DeviceMatrix w, context.Upload(band));
    context.Enter(Stage::kKernel);
    ABSL_RETURN_IF_ERROR(ToStatus(LaunchDequantize(w.view, result.dtype(), blocks.Of(first),
                                                   context.stream(), &trace.took_fast_path),
                                  "dequantizing"));
    context.Enter(Stage::kCopyOut);
    // The next kernel overwrites the band before this one.
    ABSL_RETURN_IF_ERROR(context.AwaitCopiesAside());
    const std::span to(result.mutable_data<std::byte>() + first * row_bytes, band.n * row_bytes);
    ABSL_RETURN_IF_ERROR(context.CopyOut(to, blocks.Of(first), blocks.order()));
    if (first + band.n < matrix.n) context.Enter(Stage::kCopyIn);
  }
  return absl::OkStatus();
}

}  // namespace

int64_t QuantizeBytes(const QuantizeCall& call) {
  int64_t most = 0;
  for (const QuantizeSource& source : call.sources) {
    const int64_t n = source.weights.dim(0);
    const int64_t k = source.weights.dim(1);
    most = std::max(most, BandBytes(source, PlainBanding(n, k, source.setting)));
    if (call.calibration)
      most = std::max(most, BandBytes(source, GptqBanding(n, k, source.setting)));
  }
  return most + (call.calibration ? GpuGptq::SizeBytes(call.calibration->hessian) : 0);
}

int64_t DequantizeBytes(const Quantized& matrix, DType dtype) {
  const int64_t rows = BandRowsOf(matrix.n, matrix.k, dtype);
  return LargestSliceBytes(matrix, rows) +
         FloatBlocks::SizeBytes(matrix.n, rows, matrix.k * SizeOf(dtype));
}

absl::StatusOr<std::vector<QuantizeResult>> Quantize(Context& context, const QuantizeCall& call,
                                                     Trace& trace) {
  trace.kernel = "cuda_quantize";
  const auto kernels = [&](const RoundingJob& band, void* scratch) {
    return ToStatus(LaunchRounding(band, scratch, context.stream(), &trace.took_fast_path),
                    "quantizing");
  };
  const auto round = [&](const RoundingJob& job) {
    return RoundInBands(context, job, PlainBanding(job.n, job.k, job.setting), kernels, trace);
  };
  return RunQuantize(call, round, GpuGptq(context, trace));
}

absl::StatusOr<Tensor> Dequantize(Context& context, const Quantized& matrix, DType dtype,
                                  Trace& trace) {
  trace.kernel = "cuda_dequantize";
  ABSL_ASSIGN_OR_RETURN(Tensor result, PlacedTensor(dtype, {matrix.n, matrix.k}));
  ABSL_RETURN_IF_ERROR(context.Begin());
  TouchPages({result.mutable_data<std::byte>(), result.bytes().size()});
  const int64_t rows = BandRowsOf(matrix.n, matrix.k, dtype);
  FloatBlocks blocks(matrix.n, rows);
  absl::Status status = EnqueueDecoding(context, matrix, rows, blocks, result, trace);
  status.Update(context.Finish(trace));  // Also after a failure, since copies may be under way.
  ABSL_RETURN_IF_ERROR(status);
  return result;
}

}  // namespace quantd::cuda
