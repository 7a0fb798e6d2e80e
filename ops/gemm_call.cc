#include "ops/gemm_call.h"

#include <limits>
#include <string_view>

#include "formats/experts.h"
#include "formats/presets.h"
#include "formats/status.h"

namespace quantd {
namespace {

absl::Status CheckInput(const Quantized& matrix, DType dtype, const Shape& shape) {
  const bool takes_e4m3 = ActivationTypeOf(matrix.scheme.preset) == ActivationType::kE4m3;
  if (!IsWideFloat(dtype) && !(takes_e4m3 && dtype == DType::kE4m3)) {
    return InvalidArgument("x.dtype is ", Name(dtype), ", which ", Name(matrix.scheme.preset),
                           " does not take; use float16, bfloat16 or float32");
  }
  if (shape.empty() || shape.back() != matrix.k) {
    return InvalidArgument("x.shape is ", ShapeText(shape), ", but the weight is ",
                           ShapeText(ShapeOf(matrix)), "; the last extent of x must be ", matrix.k);
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(dtype, shape));
  if (bytes / SizeOf(dtype) / matrix.k > kMaxRows) {
    return InvalidArgument("x.shape is ", ShapeText(shape), ", but a call takes at most ", kMaxRows,
                           " rows; split it");
  }
  return absl::OkStatus();
}

absl::Status CheckCompressedTensorsScaling(const Quantized& matrix) {
  const ActivationType type = ActivationTypeOf(matrix.scheme.preset);
  if (type == ActivationType::kNvfp4) {
    return InvalidArgument(
        "input_scaling is compressed_tensors, which is for int8 and e4m3 "
        "activations; leave it out for nvfp4");
  }
  constexpr int64_t kMostInputs = INT32_MAX / (128 * 128);  // Both operands may be -128.
  if (type != ActivationType::kInt8 || matrix.k <= kMostInputs) return absl::OkStatus();
  return InvalidArgument("input_scaling is compressed_tensors, which sums at most ", kMostInputs,
                         " inputs, but K is ", matrix.k, "; use per_token");
}

absl::StatusOr<ActivationRule> MakeActivationRule(const Quantized& matrix, DType source,
                                                  const GemmOptions& options) {
  ActivationRule rule{.type = ActivationTypeOf(matrix.scheme.preset), .source = source};
  if (rule.type == ActivationType::kFloat) {
    if (!options.input_scale && !options.input_scaling) return rule;
    return InvalidArgument(options.input_scale ? "input_scale" : "input_scaling", " is set, but ",
                           Name(matrix.scheme.preset),
                           " does not quantize activations; leave it out, or use out_scale");
  }
  if (options.input_scaling) {
    if (options.input_scale) {
      return InvalidArgument("input_scale is ", *options.input_scale,
                             ", so no scale is computed; leave out either it or input_scaling");
    }
    rule.scaling = *options.input_scaling;
    if (matrix.experts > 0 && rule.scaling == InputScaling::kPerTensor) {
      return InvalidArgument(
          "input_scaling is per_tensor, but with experts no scale is computed over several "
          "tokens; use per_token, or leave it out");
    }
  } else if (options.input_scale || matrix.input_scale) {
    rule.scaling = InputScaling::kStatic;
    rule.static_scale = options.input_scale ? *options.input_scale : matrix.input_scale->Apply(1);
    // The reciprocal must be finite too, also in bfloat16.
    if (!IsFinite(rule.static_scale) || rule.static_scale < std::numeric_limits<float>::min()) {
      return InvalidArgument("input_scale is ", rule.static_scale,
                             "; use a finite number of at least 1.2e-38");
    }
  } else if (rule.type == ActivationType::kNvfp4) {
    rule.scaling = matrix.experts > 0 ? InputScaling::kPerToken : InputScaling::kPerTensor;
  } else if (ScalesInputsInSpans(matrix.scheme)) {
    rule.scaling = InputScaling::kPerBlock;
  }
  if (rule.scaling == InputScaling::kCompressedTensors) {
    ABSL_RETURN_IF_ERROR(CheckCompressedTensorsScaling(matrix));
  }
  if (rule.scaling == InputScaling::kTorchao && rule.type != ActivationType::kInt8) {
    return InvalidArgument(
        "input_scaling is torchao, which is for int8 activations; leave it out "
        "for ",
        Name(matrix.scheme.preset));
  }
  if (rule.by_spans() && source == DType::kE4m3) rule.scaling = InputScaling::kPerToken;
  return rule;
}

}  // namespace

absl::StatusOr<Tensor> WidenBias(const Tensor& bias, int64_t n) {
  if (!IsWideFloat(bias.dtype()) || bias.shape() != Shape{n}) {
    return InvalidArgument("bias is ", bias.Describe(), ", but the weight has ", n,
                           " rows; use float16, bfloat16 or float32 [", n, "]");
  }
  return bias.dtype() == DType::kFloat32 ? bias.Clone() : bias.Cast(DType::kFloat32);
}

absl::StatusOr<GemmParams> MakeGemmParams(const Quantized& matrix, DType x_dtype,
                                          const Shape& x_shape, const GemmOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckInput(matrix, x_dtype, x_shape));
  GemmParams params{.n = matrix.n, .k = matrix.k};
  params.out_dtype = options.out_dtype.value_or(IsWideFloat(x_dtype) ? x_dtype : DType::kFloat16);
  if (!IsWideFloat(params.out_dtype)) {
    return InvalidArgument("out_dtype is ", Name(params.out_dtype),
                           "; use float16, bfloat16 or float32");
  }
  ABSL_ASSIGN_OR_RETURN(params.activations, MakeActivationRule(matrix, x_dtype, options));
  params.marks_nonfinite_rows = params.activations.type != ActivationType::kFloat ||
                                matrix.scheme.sparsity != Sparsity::kDense;
  params.alpha = options.out_scale.value_or(1);
  if (matrix.experts == 0 && matrix.tensor_scale) {
    params.alpha = matrix.tensor_scale->Apply(params.alpha);
  }
  if (!IsFinite(params.alpha)) {
    return InvalidArgument("out_scale is ", options.out_scale.value_or(1),
                           "; it must be finite, also times the weight's tensor scale");
  }
  return params;
}

absl::StatusOr<GemmCall> MakeGemmCall(const Quantized& matrix, const Tensor& x,
                                      const GemmOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const GemmParams params,
                        MakeGemmParams(matrix, x.dtype(), x.shape(), options));
  GemmCall call{params, x.Reshaped({x.size() / matrix.k, matrix.k}), x.shape()};
  call.y_shape.back() = matrix.n;
  ABSL_RETURN_IF_ERROR(Prefixed("y.", ByteSize(call.out_dtype, call.y_shape).status()));
  if (options.bias) {
    ABSL_ASSIGN_OR_RETURN(call.bias, WidenBias(*options.bias, matrix.n));
  }
  return call;
}

}  // namespace quantd
