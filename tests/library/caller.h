// A user of the C header, on the CPU or a GPU.

#pragma once

#include <quantd/kernels.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "formats/presets.h"
#include "tests/kernels/fixture.h"

#ifdef QUANTD_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace quantd::testing {

using Handle = std::shared_ptr<quantd_weight>;

inline absl::Status StatusOf(quantd_status code) {
  return {static_cast<absl::StatusCode>(code), quantd_last_error()};
}

inline quantd_dtype TypeOf(DType dtype) { return QUANTD_FLOAT32 + static_cast<int>(dtype); }

// Points into `q`.
inline quantd_matrix MatrixFor(const Quantized& q, const std::optional<Tensor>& bias = {}) {
  const auto of = [](const std::optional<Tensor>& tensor) {
    quantd_tensor view{};
    if (!tensor) return view;
    view = {tensor->data(), TypeOf(tensor->dtype()), tensor->rank()};
    std::ranges::copy(tensor->shape(), view.shape);
    return view;
  };
  const auto scale = [](const std::optional<TensorScale>& given) {
    return given ? quantd_scale{given->value, given->divides ? 1 : 0} : quantd_scale{};
  };
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
  return {Name(q.scheme.preset).data(),
          q.n,
          q.k,
          q.scheme.group_size,
          static_cast<int>(q.scheme.sparsity),
          q.scheme.block_size,
          of(q.codes),
          of(q.scales),
          of(q.zeros),
          of(q.offsets),
          of(q.g_idx),
          of(q.channel_scales),
          of(q.kept_positions),
          of(q.block_row_starts),
          of(q.block_columns),
          scale(q.tensor_scale),
          scale(q.input_scale),
          of(bias),
          static_cast<int>(q.experts),
          q.scheme.input_group_size,
          of(q.expert_scales)};
}

inline Handle Load(const Quantized& q, int device, const std::optional<Tensor>& bias = {}) {
  const quantd_matrix matrix = MatrixFor(q, bias);
  quantd_weight* weight = nullptr;
  FailUnlessOk(StatusOf(quantd_weight_load(&matrix, device, &weight)));
  return {weight, quantd_weight_close};
}

// Bytes between a matrix's elements, and before its first.
struct Gaps {
  int64_t start = 0;
  int64_t after_element = 0;
  int64_t after_row = 0;
  bool is_upside_down = false;
};

// A matrix on a device, among bytes that nobody may write.
class Placed {
 public:
  Placed(const Tensor& values, int device, const Gaps& gaps = {})
      : dtype_(values.dtype()), device_(device) {
    const int64_t rows = values.rank() == 1 ? 1 : values.dim(0);
    const int64_t columns = values.shape().back();
    const int64_t step = SizeOf(dtype_) + gaps.after_element;
    const int64_t pitch = columns * step + gaps.after_row;
    first_ = kMargin + gaps.start + (gaps.is_upside_down ? (rows - 1) * pitch : 0);
    rows_ = {nullptr, TypeOf(dtype_), rows, columns, gaps.is_upside_down ? -pitch : pitch, step};
    host_.assign(2 * kMargin + gaps.start + rows * pitch, kFiller);
    ForEach([&](std::byte* place, int64_t at) {
      std::memcpy(place, values.bytes().data() + at, SizeOf(dtype_));
    });
    memory_ = {host_.data(), [](std::byte*) {}};
#ifdef QUANTD_WITH_CUDA
    if (void* memory = nullptr; device != QUANTD_CPU) {
      cudaMalloc(&memory, host_.size());
      cudaMemcpy(memory, host_.data(), host_.size(), cudaMemcpyHostToDevice);
      cudaDeviceSynchronize();
      memory_ = {static_cast<std::byte*>(memory), cudaFree};
    }
#endif
    rows_.data = memory_.get() + first_;
  }

  const quantd_rows& rows() const { return rows_; }

  // Waits for the device.
  Tensor Read() {
#ifdef QUANTD_WITH_CUDA
    if (device_ != QUANTD_CPU) {
      EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
      cudaMemcpy(host_.data(), memory_.get(), host_.size(), cudaMemcpyDeviceToHost);
    }
#endif
    Tensor values = Ok(Tensor::Zeros(dtype_, {rows_.rows, rows_.columns}));
    std::vector<std::byte> rest = host_;
    ForEach([&](std::byte* place, int64_t at) {
      std::memcpy(values.mutable_data<std::byte>() + at, place, SizeOf(dtype_));
      std::fill_n(rest.begin() + (place - host_.data()), SizeOf(dtype_), kFiller);
    });
    EXPECT_EQ(std::ranges::count(rest, kFiller), std::ssize(rest)) << "a gap was written";
    return values;
  }

 private:
  static constexpr int64_t kMargin = 256;
  static constexpr std::byte kFiller{0xFF};

  // Gives each element's place in host_, and its offset in a row-major tensor.
  template <typename Visit>
  void ForEach(const Visit& visit) {
    for (int64_t i = 0; i < rows_.rows * rows_.columns; ++i) {
      visit(host_.data() + first_ + i / rows_.columns * rows_.row_pitch +
                i % rows_.columns * rows_.column_pitch,
            i * SizeOf(dtype_));
    }
  }

  DType dtype_;
  int device_;
  int64_t first_;
  quantd_rows rows_;
  std::vector<std::byte> host_;
  std::shared_ptr<std::byte> memory_;
};

inline Placed Blank(DType dtype, int64_t rows, int64_t columns, int device, const Gaps& gaps = {}) {
  return {Ok(Tensor::Zeros(dtype, {rows, columns})), device, gaps};
}

inline Tensor Times(const Handle& weight, int64_t n, const Tensor& x, int device) {
  const Placed input(x, device);
  Placed y = Blank(x.dtype(), x.dim(0), n, device);
  const quantd_gemm_args args{.x = input.rows(), .y = y.rows()};
  FailUnlessOk(StatusOf(quantd_gemm(weight.get(), &args)));
  return y.Read();
}

}  // namespace quantd::testing
