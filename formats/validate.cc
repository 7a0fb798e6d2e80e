#include "formats/validate.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/strings/str_join.h"
#include "formats/experts.h"
#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/status.h"

namespace quantd {
namespace {

// What a scheme asks of one tensor.
struct Expected {
  std::vector<DType> dtypes;
  Shape shape;
  bool optional = false;
};

std::vector<DType> ScaleTypes(const Scheme& scheme) {
  using enum DType;
  switch (scheme.preset) {
    case Preset::kW4a16:
    case Preset::kW8a8:
    case Preset::kW8a16:
    case Preset::kFp8:
      return {kFloat16, kBFloat16, kFloat32};
    case Preset::kW4a8:
      if (scheme.group_size == kPerChannel) return {};
      return {kFloat16};
    case Preset::kW4afp8:
      return {kFloat16};
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
      return {kE4m3};
    case Preset::kMxfp4:
    case Preset::kMxfp4afp8:
      return {kUInt8};
    case Preset::kW16a16:
      break;
  }
  return {};
}

absl::Status CheckTensor(const Quantized& m, std::string_view name,
                         const std::optional<Tensor>& tensor, bool wanted,
                         const Expected& expected) {
  if (!wanted) {
    if (!tensor) return absl::OkStatus();
    return InvalidArgument(name, " is given, but ", Describe(m.scheme), " has none; leave it out");
  }
  const Shape shape = WithExperts(m.experts, expected.shape);
  if (tensor ? std::ranges::count(expected.dtypes, tensor->dtype()) > 0 && tensor->shape() == shape
             : expected.optional) {
    return absl::OkStatus();
  }
  const auto append_name = [](std::string* out, DType dtype) { *out += Name(dtype); };
  return InvalidArgument(name, " is ", tensor ? tensor->Describe() : "missing", ", but ",
                         Describe(m.scheme), " of shape ", ShapeText(ShapeOf(m)), " needs ",
                         absl::StrJoin(expected.dtypes, " or ", append_name), " ",
                         ShapeText(shape));
}

absl::Status CheckTypesAndShapes(const Quantized& m) {
  using enum DType;
  const Scheme& s = m.scheme;
  const bool points = IsWeightOnlyInteger(s.preset);
  const bool blocks = s.sparsity == Sparsity::kBlock;
  const int64_t side = blocks ? s.block_size : 1;
  const int64_t block_count = m.codes.rank() > 0 ? m.codes.dim(0) : 0;
  const Shape groups = ScalesShape(s, m.n, m.k);

  Expected codes = {{CodesType(s.preset, kFloat16)},
                    blocks ? Shape{block_count, side, side} : CodesShape(s, m.n, m.k)};
  if (s.preset == Preset::kW16a16) codes.dtypes.push_back(kBFloat16);
  ABSL_RETURN_IF_ERROR(CheckTensor(m, "codes", m.codes, true, codes));
  const Expected scales = {ScaleTypes(s), groups};
  ABSL_RETURN_IF_ERROR(CheckTensor(m, "scales", m.scales, !scales.dtypes.empty(), scales));
  ABSL_RETURN_IF_ERROR(
      CheckTensor(m, "zeros", m.zeros, points && !s.symmetric, {{kUInt8}, groups}));
  ABSL_RETURN_IF_ERROR(
      CheckTensor(m, "offsets", m.offsets, !points && !s.symmetric, {{kFloat16}, groups}));
  ABSL_RETURN_IF_ERROR(CheckTensor(m, "g_idx", m.g_idx, points && s.sparsity == Sparsity::kDense,
                                   {{kInt32}, {m.k}, /*optional=*/true}));
  ABSL_RETURN_IF_ERROR(CheckTensor(m, "channel_scales", m.channel_scales, s.preset == Preset::kW4a8,
                                   {{kFloat32}, {m.n}}));
  ABSL_RETURN_IF_ERROR(CheckTensor(m, "kept_positions", m.kept_positions,
                                   s.sparsity == Sparsity::kTwoOfFour,
                                   {{kUInt8}, {m.n, CeilDiv(m.k, 8)}}));
  ABSL_RETURN_IF_ERROR(
      CheckTensor(m, "block_row_starts", m.block_row_starts, blocks, {{kInt64}, {m.n / side + 1}}));
  return CheckTensor(m, "block_columns", m.block_columns, blocks, {{kInt64}, {block_count}});
}

absl::Status CheckTensorScale(const Quantized& m, std::string_view name,
                              const std::optional<TensorScale>& scale, bool allowed) {
  if (!scale) return absl::OkStatus();
  if (!allowed) {
    return InvalidArgument(name, " is given, but ", Describe(m.scheme), " has none; leave it out");
  }
  if (IsFinite(scale->value) && scale->value > 0) return absl::OkStatus();
  return InvalidArgument(name, " is ", scale->value, "; it must be finite and above zero");
}

absl::Status CheckExpertScales(const Quantized& m) {
  if (!m.expert_scales) return absl::OkStatus();
  if (m.experts == 0 || !m.tensor_scale) {
    return InvalidArgument("expert_scales is given, but the matrix has no ",
                           m.experts == 0 ? "axis of experts; leave it out"
                                          : "tensor_scale; leave it out, or give one, which says "
                                            "whether they divide");
  }
  ABSL_RETURN_IF_ERROR(
      CheckTensor(m, "expert_scales", m.expert_scales, true, {{DType::kFloat32}, {}}));
  for (int64_t i = 0; i < m.experts; ++i) {
    ABSL_RETURN_IF_ERROR(CheckTensorScale(m, absl::StrCat("expert_scales[", i, "]"),
                                          TensorScale{m.expert_scales->FloatAt(i)}, true));
  }
  return absl::OkStatus();
}

absl::Status CheckTensorScales(const Quantized& m) {
  const Preset preset = m.scheme.preset;
  const Presence presence = TraitsOf(preset).tensor_scale;
  if (presence == Presence::kAlways && !m.tensor_scale) {
    return InvalidArgument("tensor_scale is missing, but ", Name(preset),
                           " needs one; give 1 if the block scales are the whole scale");
  }
  ABSL_RETURN_IF_ERROR(
      CheckTensorScale(m, "tensor_scale", m.tensor_scale, presence != Presence::kNever));
  ABSL_RETURN_IF_ERROR(CheckExpertScales(m));
  return CheckTensorScale(m, "input_scale", m.input_scale,
                          ActivationTypeOf(preset) != ActivationType::kFloat);
}

template <typename T, typename Predicate>
std::optional<int64_t> FindElement(const Tensor& tensor, Predicate matches) {
  const T* data = tensor.data<T>();
  return FindFirst(tensor.size(), /*cost_per_item=*/1,
                   [data, matches](int64_t i) { return matches(data[i]); });
}

// With `is_unsigned`, also finds negative values of e4m3.
std::optional<int64_t> FindNonFinite(const Tensor& tensor, bool is_unsigned) {
  const auto has_all = [](auto mask) {
    return [mask](auto bits) { return (bits & mask) == mask; };
  };
  switch (tensor.dtype()) {
    case DType::kFloat32:
      return FindElement<float>(tensor, [](float value) { return !IsFinite(value); });
    case DType::kFloat16:
      return FindElement<uint16_t>(tensor, has_all(uint16_t{0x7C00}));
    case DType::kBFloat16:
      return FindElement<uint16_t>(tensor, has_all(uint16_t{0x7F80}));
    case DType::kE4m3:
      if (!is_unsigned) return FindElement<uint8_t>(tensor, has_all(uint8_t{0x7F}));
      return FindElement<uint8_t>(tensor, [](uint8_t bits) { return bits >= 0x7F; });
    default:
      return std::nullopt;
  }
}

absl::Status CheckFinite(std::string_view name, const Tensor& tensor) {
  const bool is_unsigned = tensor.dtype() == DType::kE4m3 && name == "scales";
  const std::optional<int64_t> bad = FindNonFinite(tensor, is_unsigned);
  if (!bad) return absl::OkStatus();
  return InvalidArgument(name, PositionText(tensor.shape(), *bad), " is ", tensor.FloatAt(*bad),
                         "; it must be finite", is_unsigned ? ", with its sign bit clear" : "");
}

template <typename T>
absl::Status CheckBelow(std::string_view name, const std::optional<Tensor>& tensor, int64_t limit) {
  if (!tensor) return absl::OkStatus();
  const auto last = static_cast<std::make_unsigned_t<T>>(limit - 1);
  const std::optional<int64_t> bad = FindElement<T>(
      *tensor, [last](T value) { return static_cast<std::make_unsigned_t<T>>(value) > last; });
  if (!bad) return absl::OkStatus();
  return InvalidArgument(name, PositionText(tensor->shape(), *bad), " is ",
                         int64_t{tensor->data<T>()[*bad]}, "; it must be from 0 to ", limit - 1);
}

absl::Status CheckKeptPositions(const Quantized& m) {
  const auto illegal = [](uint8_t nibble) {
    return static_cast<uint8_t>(nibble & 3) >= static_cast<uint8_t>(nibble >> 2);
  };
  const int64_t quads = m.k / 4;
  const int64_t row_bytes = m.kept_positions->dim(1);
  const auto* data = m.kept_positions->data<uint8_t>();
  const std::optional<int64_t> row = FindFirst(m.n, row_bytes, [&](int64_t n) {
    const uint8_t* bytes = data + n * row_bytes;
    // A row's spare nibble is never read, and may hold anything.
    if (quads % 2 != 0 && illegal(bytes[quads / 2] & 0xF)) return true;
    return FindFirst(quads / 2, /*cost_per_item=*/1,
                     [bytes, illegal](int64_t i) {
                       return (int{illegal(bytes[i] & 0xF)} | int{illegal(bytes[i] >> 4)}) != 0;
                     })
        .has_value();
  });
  if (!row) return absl::OkStatus();
  int64_t quad = 0;
  while (!illegal(LoadNibble(data + *row * row_bytes, quad))) ++quad;
  return InvalidArgument("kept_positions has the nibble ",
                         int{LoadNibble(data + *row * row_bytes, quad)}, " for the weights from ",
                         ShapeText({{*row, 4 * quad}}),
                         "; it must be i0 + 4*i1 with i0 < i1: 4, 8, 9, 12, 13 or 14");
}

absl::Status CheckBlockIndices(const Quantized& m) {
  const int64_t rows = m.n / m.scheme.block_size;
  const int64_t blocks = m.block_columns->size();
  const auto* starts = m.block_row_starts->data<int64_t>();
  const auto* columns = m.block_columns->data<int64_t>();
  for (int64_t i = 0; i <= rows; ++i) {
    const bool rises = i == 0 ? starts[i] == 0 : starts[i] >= starts[i - 1];
    if (!rises || starts[i] > blocks || (i == rows && starts[i] != blocks)) {
      return InvalidArgument("block_row_starts[", i, "] is ", starts[i],
                             "; the entries must go from 0 to the number of blocks, ", blocks,
                             ", and never fall");
    }
  }
  ABSL_RETURN_IF_ERROR(
      CheckBelow<int64_t>("block_columns", m.block_columns, m.k / m.scheme.block_size));
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t block = starts[i] + 1; block < starts[i + 1]; ++block) {
      if (columns[block] > columns[block - 1]) continue;
      return InvalidArgument("block_columns[", block, "] is ", columns[block], " after ",
                             columns[block - 1], "; the columns of a block row must ascend");
    }
  }
  return absl::OkStatus();
}

// Finite floats of one type are ordered like their magnitude bits.
template <typename Bits>
Bits LargestMagnitudeBits(const Tensor& tensor, int64_t row) {
  constexpr Bits kMagnitude = static_cast<Bits>(~Bits{0}) >> 1;
  Bits largest = 0;
  for (const Bits bits : std::span(tensor.data<Bits>() + row * tensor.dim(1), tensor.dim(1))) {
    largest = std::max<Bits>(largest, bits & kMagnitude);
  }
  return largest;
}

float LargestMagnitude(const Tensor& tensor, int64_t row) {
  switch (tensor.dtype()) {
    case DType::kUInt8:
      return DecodeE8m0(
          std::ranges::max(std::span(tensor.data<uint8_t>() + row * tensor.dim(1), tensor.dim(1))));
    case DType::kE4m3:
      return DecodeE4m3(LargestMagnitudeBits<uint8_t>(tensor, row));
    case DType::kFloat16:
      return DecodeFloat16(LargestMagnitudeBits<uint16_t>(tensor, row));
    case DType::kBFloat16:
      return DecodeBFloat16(LargestMagnitudeBits<uint16_t>(tensor, row));
    default:
      return BitsToFloat(LargestMagnitudeBits<uint32_t>(tensor, row));
  }
}

// Whether the most extreme code would overflow under the most extreme parameters of row `n`.
bool RowMayOverflow(const Quantized& m, const QuantizedView& w, int64_t n) {
  const ExtremeCodes codes = ExtremeCodesOf(m.scheme.preset, w.float_type);
  GroupParams worst = SymmetricParams(m.scheme.preset, 1);
  if (m.scales) worst.scale = LargestMagnitude(*m.scales, n >> w.scale_row_shift);
  if (m.zeros) worst.zero = static_cast<float>(codes.greatest);
  if (m.offsets) worst.offset = -LargestMagnitude(*m.offsets, n);
  return !IsFinite(Dequantized(w, n, codes.least, worst));
}

absl::Status CheckNoWeightOverflows(const Quantized& all, int64_t expert) {
  const Quantized m = ExpertOf(all, expert);
  if (m.scheme.preset == Preset::kW16a16) return absl::OkStatus();
  const QuantizedView w = m.View();
  const std::optional<int64_t> n = FindFirst(m.n, GroupCount(m.scheme, m.k), [&](int64_t row) {
    return RowMayOverflow(m, w, row) && FindOverflow(w, row, DType::kFloat32).has_value();
  });
  if (!n) return absl::OkStatus();
  Shape position = {*n, FindOverflow(w, *n, DType::kFloat32).value_or(0)};
  if (all.experts > 0) position.insert(position.begin(), expert);
  return InvalidArgument(m.scales ? "scales" : "channel_scales", " are so large that weight ",
                         ShapeText(position), " overflows ",
                         Name(m.scheme.preset == Preset::kFp8 ? DType::kFloat32 : m.weight_type()),
                         "; scale the matrix down, or use a scheme with wider scales");
}

}  // namespace

std::optional<int64_t> FindOverflow(const QuantizedView& w, int64_t n, DType dtype) {
  const auto search = [&](int64_t begin, int64_t count) -> std::optional<int64_t> {
    for (int64_t k = begin; k < begin + count; ++k) {
      if (!IsFinite(RoundTo(dtype, DequantizedAt(w, n, k)))) return k;
    }
    return std::nullopt;
  };
  if (w.scheme.sparsity != Sparsity::kBlock) return search(0, w.k);
  const int side = w.scheme.block_size;
  for (int64_t i = w.block_row_starts[n / side]; i < w.block_row_starts[n / side + 1]; ++i) {
    if (const std::optional<int64_t> k = search(w.block_columns[i] * side, side)) return k;
  }
  return std::nullopt;
}

absl::Status Validate(const Quantized& matrix) {
  ABSL_ASSIGN_OR_RETURN(const Scheme canonical,
                        ResolveScheme(SpecOf(matrix.scheme), matrix.n, matrix.k));
  if (canonical != matrix.scheme) {
    return InvalidArgument("scheme is ", Describe(matrix.scheme), ", which for K = ", matrix.k,
                           " must be spelled ", Describe(canonical));
  }
  ABSL_RETURN_IF_ERROR(ByteSize(DType::kFloat32, {{matrix.n, matrix.k}}).status());
  if (matrix.experts != 0) {
    ABSL_RETURN_IF_ERROR(CheckExpertShape(ShapeOf(matrix)));
    ABSL_RETURN_IF_ERROR(CheckMayHaveExperts(matrix.scheme.sparsity));
  }
  ABSL_RETURN_IF_ERROR(CheckTypesAndShapes(matrix));
  ABSL_RETURN_IF_ERROR(CheckTensorScales(matrix));

  ABSL_RETURN_IF_ERROR(
      CheckBelow<uint8_t>("zeros", matrix.zeros, 1 << CodeBits(matrix.scheme.preset)));
  if (IsMxfp4(matrix.scheme.preset)) {
    ABSL_RETURN_IF_ERROR(CheckBelow<uint8_t>("scales", matrix.scales, 255));
  }
  ABSL_RETURN_IF_ERROR(
      CheckBelow<int32_t>("g_idx", matrix.g_idx, GroupCount(matrix.scheme, matrix.k)));
  if (matrix.kept_positions) {
    ABSL_RETURN_IF_ERROR(CheckKeptPositions(matrix));
  }
  if (matrix.block_columns) {
    ABSL_RETURN_IF_ERROR(CheckBlockIndices(matrix));
  }

  ABSL_RETURN_IF_ERROR(CheckFinite("codes", matrix.codes));
  for (const QuantizedField& field : kOptionalTensors) {
    if (const std::optional<Tensor>& tensor = matrix.*field.member) {
      ABSL_RETURN_IF_ERROR(CheckFinite(field.name, *tensor));
    }
  }
  for (int64_t expert = 0; expert < MatrixCount(matrix); ++expert) {
    ABSL_RETURN_IF_ERROR(CheckNoWeightOverflows(matrix, expert));
  }
  return absl::OkStatus();
}

}  // namespace quantd
