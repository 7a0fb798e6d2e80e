// Dequantize for dense matrices whose groups are in order, at the pace of memory. A lane turns
// eight codes into one 16-byte store (two for float32), and has the loads of four such runs in
// flight. The arithmetic is that of decode.h, with the scheme known to the compiler.

#include <bit>

#include "kernels/cuda/common/half2.cuh"
#include "kernels/cuda/quantize.h"
#include "kernels/cuda/quantize/row_block.cuh"

namespace quantd::cuda {
namespace {

constexpr int kRunSize = 8;
constexpr int kRunsInFlight = 4;
constexpr int kStripRuns = kRunsInFlight * kWarpSize;  // What a warp takes of a row.

struct Strips {
  uint32_t count;
  uint32_t per_row;
  int row_runs;
  int groups;
  int group_shift;  // A run's group is its index shifted by this.
};

template <DType kType>
__device__ uint4 Narrowed(const float (&w)[kRunSize]) {
  const auto pair = [&w](int i) { return Half2<kType>::Of(w[i], w[i + 1]).bits; };
  return {pair(0), pair(2), pair(4), pair(6)};
}

template <DType kType>
__device__ void RoundRun(float (&w)[kRunSize]) {
#pragma unroll
  for (int i = 0; i < kRunSize; i += 2) {
    const auto pair = Half2<kType>::Of(w[i], w[i + 1]);
    w[i] = pair.At(0);
    w[i + 1] = pair.At(1);
  }
}

// DecodeE2m1 without a branch: the same bits in a float32 are a number 2^126 times smaller.
__device__ float WidenE2m1(uint32_t code) {
  return BitsToFloat(static_cast<int32_t>(code << 28) >> 6 & 0x81C00000) * 0x1p126F;
}

__device__ void StoreRun(const float (&w)[kRunSize], DType dtype, void* out, int64_t run) {
  if (dtype == DType::kFloat16) {
    static_cast<uint4*>(out)[run] = Narrowed<DType::kFloat16>(w);
  } else if (dtype == DType::kBFloat16) {
    static_cast<uint4*>(out)[run] = Narrowed<DType::kBFloat16>(w);
  } else {
    static_cast<float4*>(out)[2 * run] = {w[0], w[1], w[2], w[3]};
    static_cast<float4*>(out)[2 * run + 1] = {w[4], w[5], w[6], w[7]};
  }
}

template <Preset kPreset, DType kType>
__global__ void __launch_bounds__(kRowThreads)
    DequantizeRuns(QuantizedView w, Strips strips, DType dtype, void* out) {
  constexpr int kBits = CodeBits(kPreset);
  using Codes = std::conditional_t<kBits == 4, uint32_t, uint64_t>;
  const uint32_t strip = blockIdx.x * kRowWarps + Warp();
  if (strip >= strips.count) return;
  const int64_t row = strip / strips.per_row;
  const int first = static_cast<int>(strip % strips.per_row) * kStripRuns + Lane();

  // From here on the view is of this row alone, and says what the compiler can use.
  float channel_scale = kPreset == Preset::kW4a8 ? w.channel_scales[row] : 0;
  w.channel_scales = &channel_scale;
  w.scheme.preset = kPreset;
  w.float_type = kType;
  const auto of_row = [&]<typename T>(const T* values, int count) {
    return values != nullptr ? values + (row >> w.scale_row_shift) * strips.groups * count
                             : nullptr;
  };
  w.scales = of_row(static_cast<const std::byte*>(w.scales), SizeOf(kType));
  if (kPreset != Preset::kW4a8) __builtin_assume(w.scales != nullptr);
  w.zeros = IsWeightOnlyInteger(kPreset) ? of_row(w.zeros, 1) : nullptr;
  w.offsets = kPreset == Preset::kW4afp8 ? of_row(w.offsets, 1) : nullptr;
  w.tensor_scale.divides = w.tensor_scale.divides && kPreset == Preset::kNvfp4;
  const Codes* row_codes = static_cast<const Codes*>(w.codes) + row * strips.row_runs;

  Codes codes[kRunsInFlight];
  GroupParams params[kRunsInFlight];
#pragma unroll
  for (int i = 0; i < kRunsInFlight; ++i) {
    const uint32_t run = min(first + i * kWarpSize, strips.row_runs - 1);
    codes[i] = row_codes[run];
    params[i] = ParamsOf(w, 0, run >> strips.group_shift);
  }
  // These schemes end by rounding to the type of their scales, which is cheaper in pairs.
  constexpr bool kRoundsLast =
      (IsWeightOnlyInteger(kPreset) || kPreset == Preset::kW8a8) && kType != DType::kFloat32;
  if (kRoundsLast) w.float_type = DType::kFloat32;
#pragma unroll
  for (int i = 0; i < kRunsInFlight; ++i) {
    const int run = first + i * kWarpSize;
    if (run >= strips.row_runs) return;
    float weights[kRunSize];
#pragma unroll
    for (int j = 0; j < kRunSize; ++j) {
      const auto code = static_cast<uint32_t>(codes[i] >> (kBits * j)) & ((1U << kBits) - 1);
      if constexpr (kPreset == Preset::kNvfp4) {
        weights[j] = WidenE2m1(code) * w.tensor_scale.Apply(params[i].scale);
      } else if constexpr (kPreset == Preset::kMxfp4) {
        weights[j] = WidenE2m1(code) * params[i].scale;
      } else {
        weights[j] = Dequantized(w, 0, code, params[i]);
      }
    }
    if constexpr (kRoundsLast) {
      if (dtype != kType) RoundRun<kType>(weights);
    }
    StoreRun(weights, dtype, out, row * strips.row_runs + run);
  }
}

using Kernel = void (*)(QuantizedView, Strips, DType, void*);

template <Preset kPreset>
Kernel KernelFor(DType float_type) {
  if (float_type == DType::kFloat16) return DequantizeRuns<kPreset, DType::kFloat16>;
  if (float_type == DType::kBFloat16) return DequantizeRuns<kPreset, DType::kBFloat16>;
  return DequantizeRuns<kPreset, DType::kFloat32>;
}

Kernel KernelFor(const QuantizedView& w) {
  using enum Preset;
  switch (w.scheme.preset) {
    case kW4a16:
      return KernelFor<kW4a16>(w.float_type);
    case kW8a16:
      return KernelFor<kW8a16>(w.float_type);
    case kFp8:
      return KernelFor<kFp8>(w.float_type);
    case kW8a8:
      return KernelFor<kW8a8>(w.float_type);
    case kW4a8:
      return DequantizeRuns<kW4a8, DType::kFloat16>;
    case kW4afp8:
      return w.tensor_scale.divides ? nullptr : DequantizeRuns<kW4afp8, DType::kFloat16>;
    case kNvfp4:
    case kNvfp4a16:
      return DequantizeRuns<kNvfp4, DType::kE4m3>;
    case kMxfp4:
    case kMxfp4afp8:
      return DequantizeRuns<kMxfp4, DType::kUInt8>;
    case kW16a16:
      break;
  }
  return nullptr;
}

}  // namespace

bool TryFastDequantize(const QuantizedView& w, DType dtype, void* out, cudaStream_t stream) {
  const Kernel kernel = KernelFor(w);
  const int64_t per_row = CeilDiv(w.k, kStripRuns * kRunSize);
  if (kernel == nullptr || w.scheme.sparsity != Sparsity::kDense || w.g_idx != nullptr ||
      w.k % kRunSize != 0 || w.n * per_row > INT32_MAX) {
    return false;
  }
  const Strips strips{
      .count = static_cast<uint32_t>(w.n * per_row),
      .per_row = static_cast<uint32_t>(per_row),
      .row_runs = static_cast<int>(w.k / kRunSize),
      .groups = static_cast<int>(GroupCount(w.scheme, w.k)),
      .group_shift = w.scheme.grouped()
                         ? std::countr_zero(static_cast<unsigned>(w.scheme.group_size) / kRunSize)
                         : 31};
  kernel<<<CeilDiv(strips.count, kRowWarps), kRowThreads, 0, stream>>>(w, strips, dtype, out);
  return true;
}

}  // namespace quantd::cuda
