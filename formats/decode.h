// What the plain form means, element by element. Every device decodes weights with these functions
// or is tested against them.

#pragma once

#include <cmath>
#include <cstdint>

#include "formats/dtype.h"
#include "formats/scheme.h"

namespace quantd {

// The unsigned codes that mean zero in a symmetric scheme.
inline constexpr int kInt4Zero = 8;
inline constexpr int kUInt8Zero = 128;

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
  int scale_row_shift = 0;  // As ScaleRowShift; 0 if every row has a copy of its scales.
};

// What the weights of one group share.
struct GroupParams {
  float scale = 1;
  float zero = kInt4Zero;
  float offset = 0;
};

// The bits of the code that means zero, unless there are zero points.
QUANTD_HD constexpr uint32_t ZeroCode(Preset preset) {
  if (preset == Preset::kW8a16) return kUInt8Zero;
  return CodeTypeOf(preset) == CodeType::kInt4 ? kInt4Zero : 0;
}

// Those of a symmetric group.
QUANTD_HD GroupParams SymmetricParams(Preset preset, float scale) {
  return {.scale = scale, .zero = preset == Preset::kW8a16 ? float{kUInt8Zero} : kInt4Zero};
}

// Element `index` of scales, which are e8m0 if their type is uint8.
QUANTD_HD float LoadScale(DType dtype, const void* scales, int64_t index) {
  if (dtype == DType::kUInt8) return DecodeE8m0(static_cast<const uint8_t*>(scales)[index]);
  return LoadFloat(dtype, scales, index);
}

QUANTD_HD void StoreScale(DType dtype, void* scales, int64_t index, float scale) {
  if (dtype != DType::kUInt8) return StoreFloat(dtype, scales, index, scale);
  static_cast<uint8_t*>(scales)[index] = EncodeE8m0(scale);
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
  return w.scheme.grouped() ? static_cast<int32_t>(k) / w.scheme.group_size : 0;
}

QUANTD_HD GroupParams ParamsOf(const QuantizedView& w, int64_t n, int64_t group) {
  const int64_t index = (n >> w.scale_row_shift) * GroupCount(w.scheme, w.k) + group;
  GroupParams params = SymmetricParams(w.scheme.preset, 1);
  if (w.scales != nullptr) params.scale = LoadScale(w.float_type, w.scales, index);
  if (w.zeros != nullptr) params.zero = w.zeros[index];
  if (w.offsets != nullptr) params.offset = DecodeFloat16(w.offsets[index]);
  return params;
}

// The scaled and shifted code of the schemes that round it to the type of their scales.
QUANTD_HD float ScaleInteger(DType float_type, uint32_t code, const GroupParams& params) {
  const float scaled = RoundTo(float_type, (static_cast<float>(code) - params.zero) * params.scale);
  return params.offset == 0 ? scaled : RoundTo(float_type, scaled + params.offset);
}

// The number that a GEMM multiplies an activation by. The sum of such products is then scaled by
// ChannelScale and by the tensor scale.
QUANTD_HD float GemmOperand(const Scheme& scheme, DType float_type, uint32_t code,
                            const GroupParams& params) {
  switch (scheme.preset) {
    case Preset::kW4a16:
    case Preset::kW8a16:
      return ScaleInteger(float_type, code, params);
    case Preset::kW4a8: {
      const float centred = static_cast<float>(code) - kInt4Zero;
      if (scheme.group_size == kPerChannel) return 16 * centred;
      return Clamp(rintf(centred * params.scale), -128, 127);
    }
    case Preset::kW4afp8:
      return RoundTo(DType::kE4m3, ScaleInteger(float_type, code, params));
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
    case Preset::kMxfp4:
    case Preset::kMxfp4afp8:
      return DecodeE2m1(static_cast<uint8_t>(code)) * params.scale;
    case Preset::kFp8:
      return DecodeE4m3(static_cast<uint8_t>(code)) * (scheme.grouped() ? params.scale : 1);
    case Preset::kW8a8:
      return static_cast<int8_t>(code);
    case Preset::kW16a16: {
      const auto bits = static_cast<uint16_t>(code);
      return float_type == DType::kBFloat16 ? DecodeBFloat16(bits) : DecodeFloat16(bits);
    }
  }
  __builtin_unreachable();
}

QUANTD_HD float GemmOperandAt(const QuantizedView& w, int64_t n, int64_t k) {
  return GemmOperand(w.scheme, w.float_type, CodeAt(w, n, k), ParamsOf(w, n, GroupOf(w, k)));
}

// Whether ChannelScale may be other than 1.
QUANTD_HD constexpr bool HasChannelScales(const Scheme& scheme) {
  return ActivationTypeOf(scheme.preset) == ActivationType::kInt8 ||
         (scheme.preset == Preset::kFp8 && !scheme.grouped());
}

QUANTD_HD float ChannelScale(const QuantizedView& w, int64_t n) {
  if (!HasChannelScales(w.scheme)) return 1;
  return w.channel_scales != nullptr ? w.channel_scales[n] : ParamsOf(w, n, 0).scale;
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
      return w.tensor_scale.Apply(ScaleInteger(w.float_type, code, params));
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
      return DecodeE2m1(static_cast<uint8_t>(code)) * w.tensor_scale.Apply(params.scale);
    case Preset::kW8a8:
      return RoundTo(w.float_type, static_cast<float>(static_cast<int8_t>(code)) * params.scale);
    case Preset::kFp8:
      return DecodeE4m3(static_cast<uint8_t>(code)) * params.scale;
    case Preset::kW4a16:
    case Preset::kW8a16:
    case Preset::kW16a16:
    case Preset::kMxfp4:
    case Preset::kMxfp4afp8:
      break;
  }
  return GemmOperand(w.scheme, w.float_type, code, params);
}

// Whether a GEMM rounds the weights once more, to the type of its activations.
QUANTD_HD constexpr bool GemmRoundsWeights(const Scheme& scheme) {
  return scheme.preset == Preset::kW4afp8 || (scheme.preset == Preset::kW4a8 && scheme.grouped());
}

// The weight that a GEMM multiplies by, which the loss figures describe. Where Dequantized
// overflows, this does too.
QUANTD_HD float EffectiveWeight(const QuantizedView& w, int64_t n, uint32_t code,
                                const GroupParams& params) {
  const float dequantized = Dequantized(w, n, code, params);
  if (!GemmRoundsWeights(w.scheme) || !IsFinite(dequantized)) return dequantized;
  const float operand = GemmOperand(w.scheme, w.float_type, code, params);
  return w.scheme.preset == Preset::kW4a8 ? operand * w.channel_scales[n]
                                          : w.tensor_scale.Apply(operand);
}

// The codes of the least and the greatest weight that a group with a positive scale can hold.
struct ExtremeCodes {
  uint32_t least;
  uint32_t greatest;
};
QUANTD_HD constexpr ExtremeCodes ExtremeCodesOf(Preset preset, DType float_type) {
  switch (CodeTypeOf(preset)) {
    case CodeType::kInt4:
      return {0, 15};
    case CodeType::kE2m1:
      return {15, 7};
    case CodeType::kInt8:
      return {0x80, 0x7F};
    case CodeType::kUInt8:
      return {0, 255};
    case CodeType::kE4m3:
      return {0xFE, 0x7E};
    case CodeType::kHalf:
      if (float_type == DType::kBFloat16) return {0xFF7F, 0x7F7F};
      return {0xFBFF, 0x7BFF};
  }
  __builtin_unreachable();
}

QUANTD_HD float DequantizedAt(const QuantizedView& w, int64_t n, int64_t k) {
  return Dequantized(w, n, CodeAt(w, n, k), ParamsOf(w, n, GroupOf(w, k)));
}

}  // namespace quantd
