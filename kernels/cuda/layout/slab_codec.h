// Writing single weights into slabs and reading them back, on host and GPU alike.

#pragma once

#include <cstdint>

#include "kernels/cuda/layout/slab_layout.h"

namespace quantd::cuda {

// The plain form, and the order in which its inputs go into the slabs.
struct SlabSource {
  QuantizedView plain;
  // The input of `plain` in each of `columns` columns, or -1 for padding. Null keeps their order.
  const int32_t* order = nullptr;
  int columns = 0;

  QUANTD_HD int InputOf(int column) const {
    if (column < 0 || column >= columns) return -1;
    return order != nullptr ? order[column] : column;
  }
};

// One stored code of a panel.
struct SlabPlace {
  int64_t panel;
  int slab;
  int row;
  int column;
};

namespace internal {

QUANTD_HD uint32_t EncodeParam(const SlabMatrix& matrix, float value) {
  if (matrix.float_type == DType::kUInt8) return EncodeE8m0(value);
  if (matrix.layout.param_bytes == 1) return EncodeFloat16(value * (1 << kE2m1ScaleShift)) >> 7;
  if (matrix.layout.param_bytes == 4) return FloatToBits(value);
  return matrix.float_type == DType::kBFloat16 ? EncodeBFloat16(value) : EncodeFloat16(value);
}

QUANTD_HD float DecodeParam(const SlabMatrix& matrix, uint32_t bits) {
  const auto narrow = static_cast<uint16_t>(bits);
  if (matrix.float_type == DType::kUInt8) return DecodeE8m0(static_cast<uint8_t>(bits));
  if (matrix.layout.param_bytes == 1) {
    return DecodeFloat16(static_cast<uint16_t>(narrow << 7)) / (1 << kE2m1ScaleShift);
  }
  if (matrix.layout.param_bytes == 4) return BitsToFloat(bits);
  return matrix.float_type == DType::kBFloat16 ? DecodeBFloat16(narrow) : DecodeFloat16(narrow);
}

// What a row's zero points are stored with.
QUANTD_HD float ZeroBias(const SlabMatrix& matrix, int row) {
  return static_cast<float>(matrix.layout.code_bits == 4 ? CodeBias(matrix.float_type, row)
                                                         : ByteBias(matrix.float_type));
}

QUANTD_HD uint32_t ReadBits(const uint32_t* slab, int first, int count) {
  return (slab[first / 32] >> (first % 32)) & (0xFFFFFFFFU >> (32 - count));
}

}  // namespace internal

// Writes the code at `place`, and the metadata and parameters that start there, through
// set_bits(word, bits), which ORs them into a slab that began as zeros. Padding decodes to zero,
// or at least to something finite that meets a zero of the activations.
template <typename SetBits>
QUANTD_HD void PackCode(const SlabSource& source, const SlabMatrix& matrix, const SlabPlace& place,
                        const SetBits& set_bits) {
  const SlabLayout& layout = matrix.layout;
  const QuantizedView& plain = source.plain;
  uint32_t* slab = matrix.Slab(place.panel, place.slab);
  const auto put = [&](int first, uint32_t bits) {
    set_bits(slab + first / 32, bits << (first % 32));
  };

  const int64_t n = place.panel * layout.rows() + place.row;
  const int input = layout.two_of_four ? 2 * place.column : place.column;
  const auto source_input = [&](int slab_input) {
    return n < plain.n ? source.InputOf(matrix.ColumnOf(place.panel, place.slab, slab_input)) : -1;
  };
  const int run_start = input >> layout.param_shift << layout.param_shift;
  GroupParams params = SymmetricParams(plain.scheme.preset, 0);
  if (const int first = source_input(run_start); layout.param_planes > 0 && first >= 0) {
    params = ParamsOf(plain, n, GroupOf(plain, first));
  } else if (plain.scheme.preset == Preset::kFp8 && layout.param_planes > 0) {
    // Kernels take the scale of a block from any of its rows, also from those that pad it.
    const int of_slab = source.InputOf(matrix.ColumnOf(place.panel, place.slab, run_start));
    if (of_slab >= 0) params = ParamsOf(plain, plain.n - 1, GroupOf(plain, of_slab));
  }

  const int k = source_input(input);
  const CodeType type = CodeTypeOf(plain.scheme.preset);
  const bool is_offset = type == CodeType::kInt4 || type == CodeType::kUInt8;
  uint32_t code = is_offset ? static_cast<uint32_t>(params.zero) : 0;
  // The bfloat16 decoder cannot express a scale of zero.
  if (k >= 0 && (type != CodeType::kE2m1 || params.scale != 0)) {
    code = layout.two_of_four ? StoredCode(plain, n, k / 2, plain.k / 2) : CodeAt(plain, n, k);
  }
  if (layout.splits_signs) {
    put(layout.CodeBit(place.row, place.column, /*sign=*/true), code / 8);
    code %= 8;
  }
  put(layout.CodeBit(place.row, place.column), code);

  if (layout.two_of_four && input % 4 == 0) {
    constexpr uint32_t kFirstTwo = 4;
    put(layout.MetaBit(place.row, input / 4), k >= 0 ? KeptPositions(plain, n, k / 4) : kFirstTwo);
  }
  if (layout.param_planes == 0 || input != run_start) return;
  put(layout.ParamBit(place.row, input, 0), internal::EncodeParam(matrix, params.scale));
  if (layout.param_planes == 1) return;
  const float second = plain.scheme.preset == Preset::kW4afp8
                           ? params.offset
                           : params.zero + internal::ZeroBias(matrix, place.row);
  put(layout.ParamBit(place.row, input, 1), internal::EncodeParam(matrix, second));
}

struct SlabOperand {
  float value;  // As GemmOperand gives it.
  int column;   // Of the activations; negative or beyond their end for padding.
};

QUANTD_HD SlabOperand ReadOperand(const SlabMatrix& matrix, const SlabPlace& place) {
  using internal::ReadBits;
  const SlabLayout& layout = matrix.layout;
  const uint32_t* slab = matrix.Slab(place.panel, place.slab);
  int input = place.column;
  if (layout.two_of_four) {
    const int quad = place.column / 2;
    const int bit = layout.MetaBit(place.row, quad) + 2 * (place.column % 2);
    input = 4 * quad + static_cast<int>(ReadBits(slab, bit, 2));
  }
  const auto param = [&](int plane) {
    const int first = layout.ParamBit(place.row, input, plane);
    return internal::DecodeParam(matrix, ReadBits(slab, first, 8 * layout.param_bytes));
  };
  GroupParams params = SymmetricParams(matrix.scheme.preset, 1);
  if (layout.param_planes > 0) params.scale = param(0);
  if (layout.param_planes > 1 && matrix.scheme.preset == Preset::kW4afp8) {
    params.offset = param(1);
  } else if (layout.param_planes > 1) {
    params.zero = param(1) - internal::ZeroBias(matrix, place.row);
  }
  const auto bits = [&](bool sign, int count) {
    return ReadBits(slab, layout.CodeBit(place.row, place.column, sign), count);
  };
  const uint32_t code =
      layout.splits_signs ? 8 * bits(true, 1) + bits(false, 3) : bits(false, layout.code_bits);
  return {GemmOperand(matrix.scheme, matrix.float_type, code, params),
          matrix.ColumnOf(place.panel, place.slab, input)};
}

}  // namespace quantd::cuda
