#pragma once

#include <array>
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

template <size_t kCount>
__device__ void GatePairs(const Epilogue& out, std::array<uint32_t, kCount>& gates,
                          const std::array<uint32_t, kCount>& ups) {
  const auto gate = [&]<DType kType>() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gates[i] = GatePair<kType>(out.gate, gates[i], ups[i]);
  };
  if (out.dtype == DType::kFloat16) return gate.template operator()<DType::kFloat16>();
  gate.template operator()<DType::kBFloat16>();
}

// The sum of a token's limbs, of which this lane has two. With four, its neighbour has the others,
// so the whole warp calls this.
__device__ inline float AddLimbs(const Epilogue& epilogue, float first, float second) {
  const float sum = fmaf(second, epilogue.unboost, first);
  return epilogue.limb_shift == 1 ? sum : sum + __shfl_xor_sync(~0U, sum, 1);
}

// Turns sums into results. The functions give the channel's scale, the token's scale and the bias
// for the index of a value. Without a bias, `bias` gives 0 if kAddsZero: that turns -0 into 0, as
// exact sums do on every device.
template <bool kAddsZero = true, size_t kCount, typename Channel, typename Token, typename Bias>
__device__ void ApplyEpilogue(const Epilogue& out, std::array<float, kCount>& values,
                              const Channel& channel, const Token& token, const Bias& bias) {
  const auto change = [&values](const auto& changed) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = changed(values[i], i);
  };
  if (out.channel_scales != nullptr) change([&](float y, int i) { return y * channel(i); });
  if (out.token_scales != nullptr) change([&](float y, int i) { return y * token(i); });
  if (out.alpha != 1) change([&](float y, int) { return y * out.alpha; });
  if (kAddsZero || out.bias != nullptr) change([&](float y, int i) { return y + bias(i); });
  if (out.rectifies) change([](float y, int) { return Rectify(y); });
}

// To float16 or bfloat16.
template <size_t kCount>
__device__ std::array<uint32_t, kCount / 2> NarrowPairs(DType dtype,
                                                        const std::array<float, kCount>& values) {
  std::array<uint32_t, kCount / 2> pairs;
  const auto narrow = [&](DType known) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = Narrow(known, values[2 * i], values[2 * i + 1]);
  };
  dtype == DType::kFloat16 ? narrow(DType::kFloat16) : narrow(DType::kBFloat16);
  return pairs;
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
    auto y = BitCast<std::array<float, kRows>>(sums);
    ApplyEpilogue(
        epilogue_, y, [&](int i) { return scales_.value[i]; },
        [&](int) { return epilogue_.token_scales[token]; }, [&](int i) { return bias_.value[i]; });
    return BitCast<Run<float>>(y);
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
