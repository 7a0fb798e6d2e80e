#include "formats/layouts/fp8.h"

#include "formats/layouts/source.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

constexpr std::string_view kScales = "weight_scale";

// A small matrix has scales of one shape under several group sizes, and the caller may say which.
int64_t GroupSizeOf(const Tensor& scales, int64_t n, int64_t k, int64_t hinted) {
  const auto suits = [&](int64_t size) {
    const Scheme scheme = {Preset::kFp8, static_cast<int>(size)};
    const Shape shape = ScalesShape(scheme, n, k);
    return scales.size() == shape[0] * shape[1] && (scales.rank() != 2 || scales.shape() == shape);
  };
  if ((hinted == kPerTensor || hinted == kFp8BlockSize) && suits(hinted)) return hinted;
  if (scales.rank() < 2 && hinted == 0 && suits(kPerTensor)) return kPerTensor;
  if (suits(kPerChannel)) return kPerChannel;
  return suits(kPerTensor) && !suits(kFp8BlockSize) ? kPerTensor : kFp8BlockSize;
}

}  // namespace

absl::Status PackFp8(const Fp8Dialect& dialect, const Quantized& m, TensorMap& out) {
  const Shape scalar(dialect.scalar_rank, 1);
  out["weight"] = m.codes;
  out.emplace(m.scheme.grouped() ? dialect.block_scales : kScales,
              m.scheme.group_size == kPerTensor ? m.scales->Reshaped(scalar) : *m.scales);
  return m.input_scale ? PutScalar("input_scale", scalar, m.input_scale->value, out)
                       : absl::OkStatus();
}

absl::StatusOr<Quantized> UnpackFp8(const Fp8Dialect& dialect, Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor codes, in.Peek("weight", 2));
  const int64_t n = codes.dim(0);
  const int64_t k = codes.dim(1);
  const std::string_view name = in.Has(dialect.block_scales) ? dialect.block_scales : kScales;
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, in.Peek(name));
  const int64_t group_size =
      name == kScales ? GroupSizeOf(scales, n, k, in.hint().group_size) : kFp8BlockSize;
  ABSL_ASSIGN_OR_RETURN(Quantized m, in.StartWithGroupSize(Preset::kFp8, n, k, group_size));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take("weight", {DType::kE4m3}));
  ABSL_ASSIGN_OR_RETURN(m.scales, in.Take(name, kWideFloats, ScalesShape(m.scheme, n, k)));
  if (in.Has("input_scale")) {
    ABSL_ASSIGN_OR_RETURN(m.input_scale, in.TakeScale("input_scale", /*divides=*/false));
  }
  return m;
}

std::vector<Codec> Fp8Codecs() {
  const Capacity capacity = {.preset = Preset::kFp8,
                             .group_sizes = {kPerTensor, kFp8BlockSize},
                             .scale_types = {DType::kFloat32},
                             .short_group = true,
                             .input_scale = true};
  return {{"fp8",
           {capacity},
           [](const Quantized& m, TensorMap& out) { return PackFp8(kVllmFp8, m, out); },
           [](Source& in) { return UnpackFp8(kVllmFp8, in); }}};
}

}  // namespace quantd::layouts
