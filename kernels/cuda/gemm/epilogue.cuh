#pragma once

#include <cstdint>

#include "kernels/cuda/common/epilogue.h"
#include "kernels/cuda/common/half2.cuh"

namespace quantd::cuda {

// ReLU. A NaN stays one.
__device__ inline float Rectify(float y) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(y));
  return y;
}

// Epilogue::gate on a pair of 16-bit gates and their up projections. A NaN stays one.
template <DType kType>
__device__ uint32_t GatePair(const SigmoidGate& form, uint32_t gates, uint32_t ups) {
  const auto of = [&](int half) {
    float gate = Half2<kType>{gates}.At(half);
    float up = Half2<kType>{ups}.At(half);
    asm("min.NaN.f32 %0, %0, %2; min.NaN.f32 %1, %1, %2; max.NaN.f32 %1, %1, %3;"
        : "+f"(gate), "+f"(up)
        : "f"(form.limit), "f"(-form.limit));
    return __fdividef(gate, 1 + __expf(-form.slope * gate)) * (up + form.offset);
  };
  return Half2<kType>::Of(of(0), of(1)).bits;
}

// The sum of a token's limbs, of which this lane has two. With four, its neighbour has the others,
// so the whole warp calls this.
__device__ inline float AddLimbs(const Epilogue& epilogue, float first, float second) {
  const float sum = fmaf(second, epilogue.unboost, first);
  return epilogue.limb_shift == 1 ? sum : sum + __shfl_xor_sync(~0U, sum, 1);
}

// Finishes and stores the sums of kRows consecutive rows, for one token after another.
template <int kRows>
class RowWriter {
 public:
  // `row` is a multiple of kRows. Rows from n on are dropped.
  __device__ RowWriter(const Epilogue& epilogue, int row)
      : epilogue_(epilogue), row_(row), whole_(epilogue.n % kRows == 0) {
    scales_ = Load(epilogue.channel_scales, 1);
    bias_ = Load(epilogue.bias, 0);
  }

  template <typename T>
  struct alignas(kRows * sizeof(T) < 16 ? kRows * sizeof(T) : 16) Run {
    T value[kRows];
  };

  __device__ const Epilogue& epilogue() const { return epilogue_; }

  // Before it is narrowed.
  __device__ Run<float> Finish(int token, const float (&sums)[kRows]) const {
    const float token_scale = epilogue_.token_scales != nullptr ? epilogue_.token_scales[token] : 1;
    Run<float> y;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      y.value[i] = sums[i] * scales_.value[i] * token_scale * epilogue_.alpha + bias_.value[i];
      if (epilogue_.rectifies) y.value[i] = Rectify(y.value[i]);
    }
    return y;
  }

  // With limbs, `token` is the first of their rows.
  __device__ void Write(int token, const float (&sums)[kRows]) const {
    if (row_ >= epilogue_.n) return;
    const Run<float> y = Finish(token, sums);
    const int64_t first = int64_t{token >> epilogue_.limb_shift} * epilogue_.n + row_;
    if (epilogue_.dtype == DType::kFloat32)
      return Store(y, static_cast<float*>(epilogue_.y) + first);
    Run<uint16_t> narrow;
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      const uint32_t pair = Narrow(epilogue_.dtype, y.value[i], y.value[i + 1 < kRows ? i + 1 : i]);
      memcpy(&narrow.value[i], &pair, kRows == 1 ? 2 : 4);
    }
    Store(narrow, static_cast<uint16_t*>(epilogue_.y) + first);
  }

 private:
  __device__ Run<float> Load(const float* values, float absent) const {
    Run<float> run;
#pragma unroll
    for (float& value : run.value) value = absent;
    if (values == nullptr || row_ >= epilogue_.n) return run;
    if (whole_) return *reinterpret_cast<const Run<float>*>(values + row_);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row_ + i < epilogue_.n) run.value[i] = values[row_ + i];
    }
    return run;
  }

  template <typename T>
  __device__ void Store(const Run<T>& run, T* to) const {
    if (whole_) {
      *reinterpret_cast<Run<T>*>(to) = run;
      return;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row_ + i < epilogue_.n) to[i] = run.value[i];
    }
  }

  const Epilogue& epilogue_;
  int row_;
  bool whole_;  // Whether every run is aligned and complete.
  Run<float> scales_;
  Run<float> bias_;
};

}  // namespace quantd::cuda
