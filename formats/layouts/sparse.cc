// The sparse layouts: PyTorch's CUTLASS 2:4, Sparse-Marlin, and block sparse rows.

#include <algorithm>

#include "formats/layouts/codec.h"
#include "formats/layouts/marlin.h"
#include "formats/layouts/source.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

using enum DType;

// Both 2:4 layouts store the words of kept positions in 2x2 tiles, down the matrix and then across,
// after reordering the rows.
Arrangement KeptPositionWords(std::string_view name, DType dtype, Shape shape, const Quantized& m,
                              int64_t (*row_order)(int64_t)) {
  const auto index = [rows = m.n, quads = 2 * SizeOf(dtype), row_order](int64_t n, int64_t quad) {
    const int64_t row = row_order(n);
    const int64_t column = quad / quads;
    const int64_t word = 2 * rows * (column / 2) + 4 * (row / 2) + 2 * (column % 2) + row % 2;
    return word * quads + quad % quads;
  };
  return Nibbles(name, dtype, std::move(shape), m, m.k / 4, index);
}

template <int kRun>
constexpr int64_t CutlassRowOrder(int64_t n) {
  return n / kRun * kRun + kRun / 8 * (n % 8) + n % kRun / 8;
}

constexpr int64_t MarlinRowOrder(int64_t n) {
  return n / 64 * 64 + 32 * (n % 4 / 2) + 4 * (n % 64 / 8) + 2 * (n % 2) + n % 8 / 4;
}

Arrangement CutlassMeta(const Quantized& m) {
  if (m.scheme.preset == Preset::kW8a8) {
    return KeptPositionWords("meta", kInt32, {m.n, m.k / 32}, m, CutlassRowOrder<16>);
  }
  return KeptPositionWords("meta", kInt16, {m.n, m.k / 16}, m, CutlassRowOrder<32>);
}

// CUTLASS 2:4 and block sparse rows hold the codes as we do, and a scale for each row of int8.
void PutValues(const Quantized& m, TensorMap& out) {
  out["values"] = m.codes;
  if (m.scales) out["scale"] = m.scales->Reshaped({m.n});
}

Preset PresetOf(const Tensor& values) {
  return values.dtype() == kInt8 ? Preset::kW8a8 : Preset::kW16a16;
}

absl::Status TakeValues(Source& in, Quantized& m) {
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take("values", {kFloat16, kBFloat16, kInt8}));
  if (m.scheme.preset == Preset::kW8a8) {
    ABSL_ASSIGN_OR_RETURN(m.scales, in.Take("scale", kWideFloats, {m.n, 1}));
  }
  return absl::OkStatus();
}

absl::Status PackCutlass(const Quantized& m, TensorMap& out) {
  PutValues(m, out);
  return Put(CutlassMeta(m), *m.kept_positions, out);
}

absl::StatusOr<Quantized> UnpackCutlass(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor values, in.Peek("values", 2));
  ABSL_ASSIGN_OR_RETURN(Quantized m,
                        in.Start(PresetOf(values), values.dim(0), 2 * values.dim(1), 1));
  ABSL_RETURN_IF_ERROR(TakeValues(in, m));
  ABSL_ASSIGN_OR_RETURN(m.kept_positions, in.Take(CutlassMeta(m)));
  return m;
}

Arrangement Marlin24Codes(const Quantized& m) {
  return MarlinCodes("B_24", MarlinTile::kSparse, m, m.k / 2);
}

Arrangement Marlin24Meta(const Quantized& m) {
  return KeptPositionWords("B_meta", kInt16, {m.k / 32, 2 * m.n}, m, MarlinRowOrder);
}

auto Marlin24ScaleOrder(const Quantized& m) {
  return m.scheme.group_size == kPerChannel ? nullptr : SparseScaleOrder;
}

absl::Status PackMarlin24(const Quantized& m, TensorMap& out) {
  ABSL_RETURN_IF_ERROR(Put(Marlin24Codes(m), m.codes, out));
  ABSL_RETURN_IF_ERROR(Put(Marlin24Meta(m), *m.kept_positions, out));
  return Put(ByGroup("s", kFloat16, m, Marlin24ScaleOrder(m)), *m.scales, out);
}

absl::StatusOr<Quantized> UnpackMarlin24(Source& in) {
  ABSL_ASSIGN_OR_RETURN(Quantized m, StartFromTiles(in, "B_24", "s", /*inputs_per_tile=*/32));
  ABSL_ASSIGN_OR_RETURN(m.scales, in.TakeByGroup("s", m, Marlin24ScaleOrder(m)));
  ABSL_ASSIGN_OR_RETURN(m.kept_positions, in.Take(Marlin24Meta(m)));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(Marlin24Codes(m)));
  return m;
}

absl::Status PackBsr(const Quantized& m, TensorMap& out) {
  PutValues(m, out);
  out["crow_indices"] = *m.block_row_starts;
  out["col_indices"] = *m.block_columns;
  return absl::OkStatus();
}

absl::StatusOr<Quantized> UnpackBsr(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor values, in.Peek("values", 3));
  if (in.shape().empty()) {
    return InvalidArgument(
        "shape is missing, but the tensors of layout bsr do not tell K; give it");
  }
  const auto side = static_cast<int>(std::clamp<int64_t>(values.dim(1), 1, INT32_MAX));
  ABSL_ASSIGN_OR_RETURN(Quantized m,
                        in.Start(PresetOf(values), in.shape()[0], in.shape()[1], 1, side));
  ABSL_RETURN_IF_ERROR(TakeValues(in, m));
  ABSL_ASSIGN_OR_RETURN(m.block_row_starts, in.Take("crow_indices", {kInt64}, {m.n / side + 1}));
  ABSL_ASSIGN_OR_RETURN(m.block_columns, in.Take("col_indices", {kInt64}, {values.dim(0)}));
  return m;
}

}  // namespace

std::vector<Codec> SparseCodecs() {
  using enum Preset;
  using enum Sparsity;
  const Capacity marlin = {.preset = kW4a16,
                           .sparsity = kTwoOfFour,
                           .multiples = {{128, 128}},
                           .group_sizes = {128, kPerChannel},
                           .scale_types = {kFloat16}};
  return {{"cutlass_24",
           {{kW16a16, kTwoOfFour, {{32, 32}}}, {kW8a8, kTwoOfFour, {{16, 64}}}},
           PackCutlass,
           UnpackCutlass},
          {"marlin_24", {marlin, WithEightBits(marlin)}, PackMarlin24, UnpackMarlin24},
          {"bsr", {{kW16a16, kBlock}, {kW8a8, kBlock}}, PackBsr, UnpackBsr}};
}

}  // namespace quantd::layouts
