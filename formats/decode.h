// What the plain form means, element by element. Every device decodes weights with these functions
// or is tested against them.

#pragma once

#include <cmath>
#include <cstdint>

#include "formats/dtype.h"
#include "formats/scheme.h"

namespace quantd {

// The 4-bit integer code that means zero in a symmetric scheme.
inline constexpr int kInt4Zero = 8;

// Pointers into a valid Quantized, in host or device memory. Absent tensors are null.
struct QuantizedView {
  Scheme scheme;
  int64_t n = 0;
  int64_t k = 0;
  // The type of `scales`; for w16a16 that of the codes.
  DType float_type = DType::kFloat16;
  TensorScale tensor_scale;
  const void* codes = nullptr;
  const void* scales = nullptr;
  const uint8_t* zeros = nullptr;
  const uint16_t* offsets = nullptr;
  const int32_t* g_idx = nullptr;
  const float* channel_scales = nullptr;
  const uint8_t* kept_positions = nullptr;
  const int64_t* block_row_starts = nullptr;
  const int64_t* block_columns = nullptr;
};

// What the weights of one group share.
struct GroupParams {
  float scale = 1;
  float zero = kInt4Zero;
  float offset = 0;
};

// The bits of the code that means zero; in w4a16, only if it is symmetric.
QUANTD_HD constexpr uint32_t ZeroCode(Preset preset) {
  return CodeTypeOf(preset) == CodeType::kInt4 ? kInt4Zero : 0;
}

// The bits of element [row, column] of `codes`, whose rows hold `columns` codes.
QUANTD_HD uint32_t StoredCode(const QuantizedView& w, int64_t row, int64_t column,
                              int64_t columns) {
  const auto* bytes = static_cast<const uint8_t*>(w.codes);
  switch (CodeBits(w.scheme.preset)) {
    case 4:
      return LoadNibble(bytes + row * CeilDiv(columns, 2), column);
    case 8:
      return bytes[row * columns + column];
    default:
      return static_cast<const uint16_t*>(w.codes)[row * columns + column];
  }
}

// For 2:4: the nibble i0 + 4 * i1 of the four weights from k = 4 * quad.
QUANTD_HD uint32_t KeptPositions(const QuantizedView& w, int64_t n, int64_t quad) {
  return LoadNibble(w.kept_positions + n * CeilDiv(w.k, 8), quad);
}

// The bits of the code of weight [n, k]; ZeroCode where sparsity left it out.
QUANTD_HD uint32_t CodeAt(const QuantizedView& w, int64_t n, int64_t k) {
  if (w.scheme.sparsity == Sparsity::kDense) return StoredCode(w, n, k, w.k);
  if (w.scheme.sparsity == Sparsity::kTwoOfFour) {
    const uint32_t kept = KeptPositions(w, n, k / 4);
    const auto position = static_cast<uint32_t>(k % 4);
    if (position != (kept & 3) && position != kept >> 2) return ZeroCode(w.scheme.preset);
    return StoredCode(w, n, k / 4 * 2 + (position == kept >> 2 ? 1 : 0), w.k / 2);
  }
  const int side = w.scheme.block_size;
  const int64_t column = k / side;
  int64_t low = w.block_row_starts[n / side];
  int64_t high = w.block_row_starts[n / side + 1];
  while (low < high) {
    const int64_t block = (low + high) / 2;
    if (w.block_columns[block] == column)
      return StoredCode(w, block * side + n % side, k % side, side);
    if (w.block_columns[block] < column) {
      low = block + 1;
    } else {
      high = block;
    }
  }
  return ZeroCode(w.scheme.preset);
}

QUANTD_HD int64_t GroupOf(const QuantizedView& w, int64_t k) {
  if (w.g_idx != nullptr) return w.g_idx[k];
  return w.scheme.group_size == kPerChannel ? 0 : static_cast<int32_t>(k) / w.scheme.group_size;
}

QUANTD_HD GroupParams ParamsOf(const QuantizedView& w, int64_t n, int64_t group) {
  const int64_t index = n * GroupCount(w.scheme, w.k) + group;
  GroupParams params;
  if (w.scales != nullptr) params.scale = LoadFloat(w.float_type, w.scales, index);
  if (w.zeros != nullptr) params.zero = w.zeros[index];
  if (w.offsets != nullptr) params.offset = DecodeFloat16(w.offsets[index]);
  return params;
}

// The scaled and shifted code of the schemes that round it to the type of their scales.
QUANTD_HD float ScaleInt4(DType float_type, uint32_t code, const GroupParams& params) {
  const float scaled = RoundTo(float_type, (static_cast<float>(code) - params.zero) * params.scale);
  return params.offset == 0 ? scaled : RoundTo(float_type, scaled + params.offset);
}

// The number that a GEMM multiplies an activation by. The sum of such products is then scaled by
// ChannelScale and by the tensor scale.
QUANTD_HD float GemmOperand(const Scheme& scheme, DType float_type, uint32_t code,
                            const GroupParams& params) {
  switch (scheme.preset) {
    case Preset::kW4a16:
      return ScaleInt4(float_type, code, params);
    case Preset::kW4a8: {
      const float centred = static_cast<float>(code) - kInt4Zero;
      if (scheme.group_size == kPerChannel) return 16 * centred;
      return Clamp(rintf(centred * params.scale), -128, 127);
    }
    case Preset::kW4afp8:
      return RoundTo(DType::kE4m3, ScaleInt4(float_type, code, params));
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
      return DecodeE2m1(static_cast<uint8_t>(code)) * params.scale;
    case Preset::kW8a8:
      return static_cast<int8_t>(code);
    default: {
      const auto bits = static_cast<uint16_t>(code);
      return float_type == DType::kBFloat16 ? DecodeBFloat16(bits) : DecodeFloat16(bits);
    }
  }
}

QUANTD_HD float GemmOperandAt(const QuantizedView& w, int64_t n, int64_t k) {
  return GemmOperand(w.scheme, w.float_type, CodeAt(w, n, k), ParamsOf(w, n, GroupOf(w, k)));
}

QUANTD_HD float ChannelScale(const QuantizedView& w, int64_t n) {
  if (w.scheme.preset == Preset::kW8a8) return LoadFloat(w.float_type, w.scales, n);
  return w.channel_scales != nullptr ? w.channel_scales[n] : 1;
}

// What Dequantize returns for a code of row `n`, before it is rounded to the type asked for.
QUANTD_HD float Dequantized(const QuantizedView& w, int64_t n, uint32_t code,
                            const GroupParams& params) {
  switch (w.scheme.preset) {
    case Preset::kW4a8: {
      const float step = w.scheme.group_size == kPerChannel
                             ? 16 * w.channel_scales[n]
                             : RoundTo(DType::kFloat16, params.scale * w.channel_scales[n]);
      return RoundTo(DType::kFloat16, (static_cast<float>(code) - kInt4Zero) * step);
    }
    case Preset::kW4afp8:
      return w.tensor_scale.Apply(ScaleInt4(w.float_type, code, params));
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
      return DecodeE2m1(static_cast<uint8_t>(code)) * w.tensor_scale.Apply(params.scale);
    case Preset::kW8a8:
      return RoundTo(w.float_type, static_cast<float>(static_cast<int8_t>(code)) * params.scale);
    default:
      return GemmOperand(w.scheme, w.float_type, code, params);
  }
}

QUANTD_HD float DequantizedAt(const QuantizedView& w, int64_t n, int64_t k) {
  return Dequantized(w, n, CodeAt(w, n, k), ParamsOf(w, n, GroupOf(w, k)));
}

}  // namespace quantd
