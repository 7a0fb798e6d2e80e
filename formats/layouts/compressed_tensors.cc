// compressed-tensors' formats, told apart by their tensors: pack-quantized (w4a16, w8a16),
// int-quantized (w8a8), float-quantized (fp8), nvfp4-pack-quantized and mxfp4-pack-quantized.
// Packed signed values are stored offset by half their range, which makes them our unsigned ones.

#include <algorithm>

#include "formats/layouts/codec.h"
#include "formats/layouts/fp8.h"
#include "formats/layouts/nvfp4.h"
#include "formats/layouts/source.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

using enum DType;

constexpr Nvfp4Dialect kNvfp4Dialect = {.codes = "weight_packed",
                                        .scales = "weight_scale",
                                        .tensor_scale = "weight_global_scale",
                                        .input_scale = "input_global_scale",
                                        .divides = true};

constexpr Fp8Dialect kFp8Dialect = {.block_scales = "weight_scale", .scalar_rank = 1};

// Ours, with each row padded to whole words. Where it needs none, the bytes are shared.
Arrangement PackedCodes(const Quantized& m) {
  const int64_t stride = RoundUp(m.k, WordCodes(m));
  return CodeWords("weight_packed", {m.n, stride / WordCodes(m)}, m, m.k,
                   [stride](int64_t n, int64_t k) { return n * stride + k; });
}

Arrangement Zeros(const Quantized& m) {
  return ZeroWords("weight_zero_point", {CeilDiv(m.n, WordCodes(m)), Groups(m)}, m,
                   [groups = Groups(m), fields = WordCodes(m)](int64_t n, int64_t group) {
                     return fields * (n / fields * groups + group) + n % fields;
                   });
}

absl::Status PackWords(const Quantized& m, TensorMap& out) {
  const Arrangement codes = PackedCodes(m);
  ABSL_ASSIGN_OR_RETURN(out["weight_packed"], m.k % WordCodes(m) == 0
                                                  ? Reinterpret(m.codes, kInt32, codes.shape)
                                                  : Scatter(codes, m.codes));
  ABSL_ASSIGN_OR_RETURN(Tensor shape, Tensor::Zeros(kInt64, {2}));
  std::ranges::copy(Shape{m.n, m.k}, shape.mutable_data<int64_t>());
  out["weight_shape"] = shape;
  out["weight_scale"] = *m.scales;
  if (m.g_idx) out["weight_g_idx"] = *m.g_idx;
  return m.zeros ? Put(Zeros(m), *m.zeros, out) : absl::OkStatus();
}

// One scale for the whole tensor is repeated for each row. The codes must have been taken, which
// bounds their number.
absl::StatusOr<Tensor> TakeScales(const Quantized& m, Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor given, in.Take("weight_scale", kWideFloats));
  if (given.size() != 1) return in.Take("weight_scale", kWideFloats, {m.n, Groups(m)});
  ABSL_ASSIGN_OR_RETURN(Tensor scales, Tensor::Zeros(given.dtype(), {m.n, 1}));
  for (int64_t n = 0; n < m.n; ++n) {
    StoreFloat(given.dtype(), scales.mutable_data(), n, given.FloatAt(0));
  }
  return scales;
}

absl::StatusOr<Shape> TakeShape(Source& in) {
  if (!in.Has("weight_shape") && !in.shape().empty()) return in.shape();
  ABSL_ASSIGN_OR_RETURN(const Tensor shape, in.Take("weight_shape", {kInt64}, {2}));
  return Shape(shape.data<int64_t>(), shape.data<int64_t>() + 2);
}

absl::StatusOr<Quantized> UnpackWords(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Shape shape, TakeShape(in));
  ABSL_RETURN_IF_ERROR(ByteSize(kFloat32, shape).status());
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Peek("weight_scale"));
  ABSL_ASSIGN_OR_RETURN(Tensor words, in.Peek("weight_packed", 2));
  ABSL_ASSIGN_OR_RETURN(const Preset preset,
                        in.PresetOfWords("weight_packed", words.dim(1), shape[1]));
  ABSL_ASSIGN_OR_RETURN(
      Quantized m, in.Start(preset, shape[0], shape[1], scales.rank() == 2 ? scales.dim(1) : 1));
  ABSL_ASSIGN_OR_RETURN(words, in.Take("weight_packed", {kInt32}, PackedCodes(m).shape));
  ABSL_ASSIGN_OR_RETURN(m.codes, m.k % WordCodes(m) == 0
                                     ? Reinterpret(words, kUInt8, CodesShape(m.scheme, m.n, m.k))
                                     : Gather(PackedCodes(m), words));
  ABSL_ASSIGN_OR_RETURN(m.scales, TakeScales(m, in));
  if (in.Has("weight_zero_point")) {
    ABSL_ASSIGN_OR_RETURN(m.zeros, in.Take(Zeros(m)));
  }
  if (in.Has("weight_g_idx")) {
    ABSL_ASSIGN_OR_RETURN(m.g_idx, in.Take("weight_g_idx", {kInt32}, {m.k}));
  }
  return m;
}

absl::Status PackInt8(const Quantized& m, TensorMap& out) {
  out["weight"] = m.codes;
  out["weight_scale"] = *m.scales;
  return m.input_scale ? PutScalar("input_scale", {1}, m.input_scale->value, out)
                       : absl::OkStatus();
}

// Symmetric files may hold zero points that are all 0.
absl::StatusOr<bool> HasZeroPoints(Source& in, std::string_view name) {
  if (!in.Has(name)) return false;
  ABSL_ASSIGN_OR_RETURN(const Tensor zeros, in.Take(name, {kInt8, kInt32}));
  return std::ranges::any_of(zeros.bytes(), [](std::byte byte) { return byte != std::byte{0}; });
}

absl::StatusOr<Quantized> UnpackInt8(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor codes, in.Peek("weight", 2));
  ABSL_ASSIGN_OR_RETURN(Quantized m, in.Start(Preset::kW8a8, codes.dim(0), codes.dim(1), 1));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take("weight", {kInt8}));
  ABSL_ASSIGN_OR_RETURN(m.scales, TakeScales(m, in));
  ABSL_ASSIGN_OR_RETURN(const bool shifted_weights, HasZeroPoints(in, "weight_zero_point"));
  if (shifted_weights) {
    return InvalidArgument("tensors[\"weight_zero_point\"] is not all 0, but w8a8 is symmetric");
  }
  if (!in.Has("input_scale")) return m;
  ABSL_ASSIGN_OR_RETURN(m.input_scale, in.TakeScale("input_scale", /*divides=*/false));
  ABSL_ASSIGN_OR_RETURN(const bool shifted_inputs, HasZeroPoints(in, "input_zero_point"));
  if (shifted_inputs) {
    m.input_scale.reset();
    in.Note("input_scale was dropped, because it goes with a zero point, which w8a8 lacks");
  }
  return m;
}

absl::Status PackMxfp4(const Quantized& m, TensorMap& out) {
  out["weight_packed"] = m.codes;
  out["weight_scale"] = *m.scales;
  return absl::OkStatus();
}

absl::StatusOr<Quantized> UnpackMxfp4(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor codes, in.Peek("weight_packed", 2));
  const int64_t k = 2 * codes.dim(1);
  ABSL_ASSIGN_OR_RETURN(Quantized m,
                        in.Start(in.Mxfp4Preset(), codes.dim(0), k, k / kMxfp4GroupSize));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take("weight_packed", {kUInt8}));
  ABSL_ASSIGN_OR_RETURN(m.scales, in.Take("weight_scale", {kUInt8}, {m.n, Groups(m)}));
  return m;
}

absl::Status PackAny(const Quantized& m, TensorMap& out) {
  switch (m.scheme.preset) {
    case Preset::kW4a16:
    case Preset::kW8a16:
      return PackWords(m, out);
    case Preset::kW8a8:
      return PackInt8(m, out);
    case Preset::kFp8:
      return PackFp8(kFp8Dialect, m, out);
    case Preset::kMxfp4:
    case Preset::kMxfp4afp8:
      return PackMxfp4(m, out);
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
      return PackNvfp4(kNvfp4Dialect, m, out);
    case Preset::kW4a8:
    case Preset::kW4afp8:
    case Preset::kW16a16:
      break;
  }
  return absl::InternalError("the layout's capacity let a scheme through that it does not hold");
}

absl::StatusOr<Quantized> UnpackAny(Source& in) {
  if (!in.Has("weight_packed") && in.Has("weight")) {
    ABSL_ASSIGN_OR_RETURN(const Tensor codes, in.Peek("weight"));
    return codes.dtype() == kE4m3 ? UnpackFp8(kFp8Dialect, in) : UnpackInt8(in);
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor packed, in.Peek("weight_packed"));
  if (packed.dtype() != kUInt8) return UnpackWords(in);
  // NVFP4's scales may come as bytes too, but then twice as many.
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Peek("weight_scale"));
  const bool mxfp4 =
      scales.dtype() == kUInt8 && scales.size() * kMxfp4GroupSize == 2 * packed.size();
  return mxfp4 ? UnpackMxfp4(in) : UnpackNvfp4(kNvfp4Dialect, in);
}

}  // namespace

std::vector<Codec> CompressedTensorsCodecs() {
  std::vector<Capacity> holds = Nvfp4Capacities(kNvfp4Dialect);
  holds.push_back({.preset = Preset::kW4a16, .asymmetric = true, .act_order = true});
  holds.push_back(WithEightBits(holds.back()));
  holds.push_back({.preset = Preset::kW8a8, .input_scale = true});
  holds.push_back({.preset = Preset::kFp8, .short_group = true, .input_scale = true});
  holds.push_back({.preset = Preset::kMxfp4});
  holds.push_back({.preset = Preset::kMxfp4afp8});
  return {{"compressed_tensors", holds, PackAny, UnpackAny}};
}

}  // namespace quantd::layouts
