#include "devices/device.h"

#include <algorithm>
#include <array>
#include <utility>

#include "formats/parallel.h"
#include "formats/status.h"
#include "kernels/cpu/gptq.h"
#include "ops/quantize_run.h"

namespace quantd {
namespace {

// The CPU's threads each keep a few rows as floats, and the tables of their groups.
int64_t RowScratchBytes(int64_t n, int64_t k) {
  constexpr int64_t kBytesPerInput = 32;
  return std::min<int64_t>(n, HostThreadCount()) * k * kBytesPerInput;
}

absl::Status CannotShare() { return absl::UnimplementedError("this device shares no weights"); }

}  // namespace

int64_t Device::QuantizeBytes(const QuantizeCall& call) const {
  int64_t bytes = 0;
  int64_t most_rows = 0;
  for (const QuantizeSource& source : call.sources) {
    const int64_t n = source.weights.dim(0);
    most_rows = std::max(most_rows, n);
    // A sparse matrix is made from the dense one, and with its indices is no larger.
    const int copies = source.setting.scheme.sparsity == Sparsity::kDense ? 1 : 2;
    bytes += copies * n * RoundedRowBytes(source) + RowScratchBytes(n, source.weights.dim(1));
  }
  if (call.calibration) bytes += GptqScratchBytes(most_rows, call.calibration->hessian.dim(0));
  return bytes;
}

int64_t Device::DequantizeBytes(const Quantized& matrix, DType dtype) const {
  return matrix.n * matrix.k * SizeOf(dtype) + RowScratchBytes(matrix.n, matrix.k);
}

LoadSize Device::LoadBytes(const Quantized& matrix, const std::optional<Tensor>& bias) const {
  return {.resident_bytes = matrix.size_bytes() + (bias ? bias->size_bytes() : 0)};
}

// Besides y, the CPU holds a batch of x as floats: 8 MiB, or one row.
int64_t Device::ProductBytes(const Quantized& matrix, const ProductParams& params,
                             int64_t m) const {
  const int64_t row_bytes = (matrix.k + 64) * int64_t{sizeof(float)};
  const int64_t batch_bytes = std::min(m * row_bytes, (int64_t{8} << 20) + row_bytes);
  return m * matrix.n * SizeOf(params.out_dtype) + batch_bytes +
         (matrix.g_idx ? RowScratchBytes(matrix.n, matrix.k) : 0);
}

int64_t Device::ChainBytes(const ChainCall& call) const {
  const int64_t rows = call.m() * call.params.Passes();
  int64_t bytes = call.mask ? call.mask->size_bytes() : 0;
  if (call.params.routes > 0) {
    // The routes, their sorted copy with its rows of x, and the sums of what they yield.
    constexpr int64_t kRouteBytes = 32;
    bytes += rows * (kRouteBytes + call.x.dim(1) * SizeOf(call.x.dtype())) +
             call.m() * call.y_shape.back() * SizeOf(call.params.out_dtype);
  }
  const ChainProduct* next = call.products.data();
  for (const ChainLayer& layer : call.params.layers) {
    for (const ProductParams& product : layer.products) {
      if (next->matrix->experts > 0 && next->bias) bytes += next->bias->size_bytes();
      const Quantized& matrix = *(next++)->matrix;
      if (call.params.Ranks(layer)) {
        Quantized range = matrix;
        range.n = TopKRangeRows(call.m(), matrix.n);
        bytes += ProductBytes(range, product, call.m());
      } else {
        // Joining writes at most as much again.
        bytes += (layer.joins() ? 2 : 1) * ProductBytes(matrix, product, rows);
      }
    }
  }
  // The keys of the best, and the values and indices that they become.
  return bytes + call.m() * call.params.top_k * 20;
}

absl::StatusOr<int64_t> Device::SharedBytes(int64_t /*resident_bytes*/) const {
  return CannotShare();
}

absl::StatusOr<std::unique_ptr<ResidentWeight>> Device::CopyToShare(
    const ResidentWeight& /*weight*/) {
  return CannotShare();
}

absl::StatusOr<ExportedWeight> Device::Export(const ResidentWeight& /*weight*/) const {
  return CannotShare();
}

absl::StatusOr<Tensor> Device::Gemm(const ResidentWeight& weight, const GemmCall& call,
                                    Trace& trace) {
  ABSL_ASSIGN_OR_RETURN(ChainResult result,
                        Chain(std::array{&weight}, ChainOf(call), absl::OkStatus, trace));
  return std::move(result.y);
}

}  // namespace quantd
