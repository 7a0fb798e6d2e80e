#include "formats/layouts/nvfp4.h"

#include "formats/layouts/fp8.h"
#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/layouts/source.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

using enum DType;

constexpr Nvfp4Dialect kModelOpt = {.codes = "weight",
                                    .scales = "weight_scale",
                                    .tensor_scale = "weight_scale_2",
                                    .input_scale = "input_scale",
                                    .scalar_rank = 0};
constexpr Nvfp4Dialect kTensorRtLlm = {.codes = "weight",
                                       .scales = "weight_scale_swizzled",
                                       .tensor_scale = "global_scale",
                                       .divides = true,
                                       .swizzled = true};

Arrangement SwizzledScales(std::string_view name, const Quantized& m) {
  const int64_t blocks = Groups(m);
  const auto index = [blocks](int64_t n, int64_t block) {
    return SwizzledScaleIndex(n, block, blocks);
  };
  return {name, kUInt8, {SwizzledScaleBytes(m.n, blocks)}, 8, kE4m3, m.n, blocks, 8, index};
}

// Frameworks without an e4m3 type pass the scales as bytes.
absl::StatusOr<Tensor> TakeBlockScales(const Nvfp4Dialect& dialect, const Quantized& m,
                                       Source& in) {
  Shape shape = {m.n, Groups(m)};
  const Shape padded = {RoundUp(m.n, 128), RoundUp(Groups(m), 4)};
  ABSL_ASSIGN_OR_RETURN(const Tensor bytes, in.Take(dialect.scales, {kE4m3, kUInt8},
                                                    dialect.swizzled ? padded : shape));
  if (dialect.swizzled) return Gather(SwizzledScales(dialect.scales, m), bytes);
  return Reinterpret(bytes, kE4m3, std::move(shape));
}

// ModelOpt also writes FP8 with one scale, under the names that vLLM gives it.
absl::Status PackModelOpt(const Quantized& m, TensorMap& out) {
  if (m.scheme.preset == Preset::kFp8) return PackFp8(kVllmFp8, m, out);
  return PackNvfp4(kModelOpt, m, out);
}

absl::StatusOr<Quantized> UnpackModelOpt(Source& in) {
  ABSL_ASSIGN_OR_RETURN(const Tensor codes, in.Peek(kModelOpt.codes));
  return codes.dtype() == kE4m3 ? UnpackFp8(kVllmFp8, in) : UnpackNvfp4(kModelOpt, in);
}

}  // namespace

std::vector<Capacity> Nvfp4Capacities(const Nvfp4Dialect& dialect) {
  return {{.preset = Preset::kNvfp4,
           .input_scale = !dialect.input_scale.empty(),
           .scales_divide = dialect.divides},
          {.preset = Preset::kNvfp4a16, .scales_divide = dialect.divides}};
}

absl::Status PackNvfp4(const Nvfp4Dialect& dialect, const Quantized& m, TensorMap& out) {
  out.emplace(dialect.codes, m.codes);
  if (dialect.swizzled) {
    ABSL_RETURN_IF_ERROR(Put(SwizzledScales(dialect.scales, m), *m.scales, out));
  } else {
    out.emplace(dialect.scales, *m.scales);
  }
  const Shape scalar(dialect.scalar_rank, 1);
  if (m.input_scale) {
    ABSL_RETURN_IF_ERROR(PutScalar(dialect.input_scale, scalar, m.input_scale->value, out));
  }
  return PutScalar(dialect.tensor_scale, scalar, m.tensor_scale->value, out);
}

absl::StatusOr<Quantized> UnpackNvfp4(const Nvfp4Dialect& dialect, Source& in) {
  const bool weights_only = in.hint().name == Name(Preset::kNvfp4a16);
  ABSL_ASSIGN_OR_RETURN(const Tensor codes, in.Peek(dialect.codes, 2));
  const int64_t k = 2 * codes.dim(1);
  ABSL_ASSIGN_OR_RETURN(Quantized m, in.Start(weights_only ? Preset::kNvfp4a16 : Preset::kNvfp4,
                                              codes.dim(0), k, k / kNvfp4GroupSize));
  ABSL_ASSIGN_OR_RETURN(m.codes, in.Take(dialect.codes, {kUInt8}));
  ABSL_ASSIGN_OR_RETURN(m.scales, TakeBlockScales(dialect, m, in));
  ABSL_ASSIGN_OR_RETURN(m.tensor_scale, in.TakeScale(dialect.tensor_scale, dialect.divides));
  if (dialect.input_scale.empty() || !in.Has(dialect.input_scale)) return m;
  ABSL_ASSIGN_OR_RETURN(m.input_scale, in.TakeScale(dialect.input_scale, dialect.divides));
  if (weights_only) {
    m.input_scale.reset();
    in.Note(absl::StrCat(dialect.input_scale,
                         " was dropped, because nvfp4a16 does not quantize activations"));
  }
  return m;
}

std::vector<Codec> Nvfp4Codecs() {
  std::vector<Capacity> modelopt = Nvfp4Capacities(kModelOpt);
  modelopt.push_back({.preset = Preset::kFp8,
                      .group_sizes = {kPerTensor},
                      .scale_types = {kFloat32},
                      .input_scale = true});
  return {{"modelopt", modelopt, PackModelOpt, UnpackModelOpt},
          {"trtllm", Nvfp4Capacities(kTensorRtLlm),
           [](const Quantized& m, TensorMap& out) { return PackNvfp4(kTensorRtLlm, m, out); },
           [](Source& in) { return UnpackNvfp4(kTensorRtLlm, in); }}};
}

}  // namespace quantd::layouts
