#include "library/arguments.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "formats/experts.h"
#include "formats/presets.h"
#include "formats/status.h"
#include "formats/validate.h"

namespace quantd::library {
namespace {

static_assert(QUANTD_INT64 - QUANTD_FLOAT32 == static_cast<int>(DType::kInt64) &&
              QUANTD_BLOCK_SPARSE == static_cast<int>(Sparsity::kBlock) &&
              QUANTD_CLAMPED_SWIGLU == static_cast<int>(Nonlinearity::kClampedSwiglu));

absl::StatusOr<DType> ReadType(std::string_view field, quantd_dtype dtype) {
  if (dtype >= QUANTD_FLOAT32 && dtype <= QUANTD_INT64) {
    return static_cast<DType>(dtype - QUANTD_FLOAT32);
  }
  return InvalidArgument(field, ".dtype is ", dtype, "; use a constant such as QUANTD_FLOAT16");
}

absl::Status NoData(std::string_view field) {
  return InvalidArgument(field, ".data is null; point it at the elements");
}

absl::StatusOr<std::optional<Tensor>> ReadTensor(std::string_view field,
                                                 const quantd_tensor& tensor) {
  if (tensor.dtype == 0 && tensor.data == nullptr) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const DType dtype, ReadType(field, tensor.dtype));
  if (tensor.rank < 0 || tensor.rank > std::ssize(tensor.shape)) {
    return InvalidArgument(field, ".rank is ", tensor.rank, "; use 1 to ", std::size(tensor.shape));
  }
  const Shape shape(tensor.shape, tensor.shape + tensor.rank);
  const absl::StatusOr<int64_t> size = ByteSize(dtype, shape);
  ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat(field, "."), size.status()));
  if (tensor.data == nullptr && *size > 0) return NoData(field);
  return Tensor::Wrap(dtype, shape,
                      {static_cast<const std::byte*>(tensor.data), static_cast<size_t>(*size)},
                      /*owner=*/nullptr);
}

std::optional<TensorScale> ReadScale(const quantd_scale& scale) {
  if (scale.value == 0) return std::nullopt;
  return TensorScale{scale.value, scale.divides != 0};
}

absl::StatusOr<Strided> ReadRows(std::string_view field, const quantd_rows& rows) {
  ABSL_ASSIGN_OR_RETURN(const DType dtype, ReadType(field, rows.dtype));
  const absl::StatusOr<int64_t> size = ByteSize(dtype, std::array{rows.rows, rows.columns});
  if (!size.ok()) return Prefixed(absl::StrCat(field, "."), size.status());
  if (rows.data == nullptr && *size > 0) return NoData(field);
  Strided matrix = Strided::RowMajor(rows.data, dtype, rows.rows, rows.columns);
  if (rows.column_pitch != 0) matrix.column_pitch = rows.column_pitch;
  matrix.row_pitch = rows.row_pitch != 0 ? rows.row_pitch : rows.columns * matrix.column_pitch;
  return matrix;
}

absl::StatusOr<std::optional<Strided>> ReadOptionalRows(std::string_view field,
                                                        const quantd_rows& rows) {
  if (rows.dtype == 0 && rows.data == nullptr) return std::nullopt;
  return ReadRows(field, rows);
}

absl::Status CheckShape(std::string_view field, const Strided& matrix, const Shape& shape) {
  if (matrix.rows == shape[0] && matrix.columns == shape[1]) return absl::OkStatus();
  return InvalidArgument(field, ".shape is ", ShapeText({{matrix.rows, matrix.columns}}),
                         ", which does not fit x and the weight; use ", ShapeText(shape));
}

// Otherwise two results would land in one place.
absl::Status CheckWritable(std::string_view field, const Strided& matrix) {
  std::array axes = {std::pair(std::abs(matrix.row_pitch), matrix.rows),
                     std::pair(std::abs(matrix.column_pitch), matrix.columns)};
  std::ranges::sort(axes);
  int64_t taken = SizeOf(matrix.dtype);
  for (const auto& [pitch, extent] : axes) {
    if (extent <= 1) continue;
    if (pitch < taken) {
      return InvalidArgument(field, " has the pitches ", matrix.row_pitch, " and ",
                             matrix.column_pitch, ", so its elements overlap; count them in bytes");
    }
    taken += (extent - 1) * pitch;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<InputScaling>> ReadScaling(int32_t scaling) {
  constexpr std::array kScalings = {InputScaling::kPerToken, InputScaling::kPerTensor,
                                    InputScaling::kCompressedTensors, InputScaling::kTorchao};
  if (scaling == 0) return std::nullopt;
  if (scaling > 0 && scaling <= std::ssize(kScalings)) return kScalings.at(scaling - 1);
  return InvalidArgument("input_scaling is ", scaling,
                         "; use a constant such as QUANTD_SCALE_PER_TOKEN, or 0");
}

// What both kinds of arguments have. Each of `weights` becomes a layer.
template <typename Args>
absl::StatusOr<Call> StartCall(std::initializer_list<const Weight*> weights, const Args& args) {
  Call call{.weights = weights, .stream = args.stream};
  if (args.workspace != nullptr) {
    call.workspace = {static_cast<std::byte*>(args.workspace), args.workspace_bytes};
  }
  ABSL_ASSIGN_OR_RETURN(call.x, ReadRows("x", args.x));
  ABSL_ASSIGN_OR_RETURN(call.y, ReadRows("y", args.y));
  ABSL_ASSIGN_OR_RETURN(call.expert_ids, ReadOptionalRows("expert_ids", args.expert_ids));
  ABSL_ASSIGN_OR_RETURN(const auto scaling, ReadScaling(args.input_scaling));
  for (const Weight* weight : weights) {
    call.layers.push_back({{&weight->outline()}, {.input_scaling = scaling}});
  }
  call.layers.back().options.out_dtype = call.y.dtype;
  return call;
}

absl::Status AddChain(int64_t top_k, Call& call) {
  const auto stand_in = [](const Strided& matrix) {
    return Tensor::Placeholder(matrix.dtype, {matrix.rows, matrix.columns});
  };
  ABSL_ASSIGN_OR_RETURN(RowOptions rows, RowOptionsOf(call, stand_in));
  rows.are_elsewhere = true;
  ABSL_ASSIGN_OR_RETURN(call.chain, MakeChainCall(call.layers, stand_in(call.x), top_k, rows));
  ABSL_RETURN_IF_ERROR(CheckShape("y", call.y, call.chain.y_shape));
  return CheckWritable("y", call.y);
}

}  // namespace

absl::StatusOr<RowOptions> RowOptionsOf(
    const Call& call, absl::FunctionRef<absl::StatusOr<Tensor>(const Strided&)> make) {
  RowOptions rows;
  if (call.expert_ids) {
    ABSL_ASSIGN_OR_RETURN(const Tensor ids, make(*call.expert_ids));
    rows.expert_ids = call.expert_weights ? ids : ids.Reshaped({ids.size()});
  }
  if (call.expert_weights) {
    ABSL_ASSIGN_OR_RETURN(rows.expert_weights, make(*call.expert_weights));
  }
  if (call.mask) {
    ABSL_ASSIGN_OR_RETURN(rows.mask, make(*call.mask));
  }
  return rows;
}

absl::StatusOr<HostMatrix> ReadMatrix(const quantd_matrix& matrix) {
  if (matrix.sparsity < QUANTD_DENSE || matrix.sparsity > QUANTD_BLOCK_SPARSE) {
    return InvalidArgument("sparsity is ", matrix.sparsity,
                           "; use QUANTD_DENSE, QUANTD_TWO_OF_FOUR or QUANTD_BLOCK_SPARSE");
  }
  Quantized read{.n = matrix.n,
                 .k = matrix.k,
                 .tensor_scale = ReadScale(matrix.tensor_scale),
                 .input_scale = ReadScale(matrix.input_scale),
                 .experts = matrix.experts};
  ABSL_ASSIGN_OR_RETURN(const std::optional<Tensor> codes, ReadTensor("codes", matrix.codes));
  if (!codes) return InvalidArgument("codes is not set; every matrix needs them");
  read.codes = *codes;
  // In the order of kOptionalTensors.
  const std::array tensors = {&matrix.scales,           &matrix.zeros,
                              &matrix.offsets,          &matrix.g_idx,
                              &matrix.channel_scales,   &matrix.kept_positions,
                              &matrix.block_row_starts, &matrix.block_columns,
                              &matrix.expert_scales};
  static_assert(tensors.size() == std::size(kOptionalTensors));
  for (size_t i = 0; const QuantizedField& field : kOptionalTensors) {
    ABSL_ASSIGN_OR_RETURN(read.*field.member, ReadTensor(field.name, *tensors.at(i++)));
  }
  const SchemeSpec spec{.name = matrix.scheme != nullptr ? matrix.scheme : "",
                        .group_size = matrix.group_size,
                        .symmetric = !read.zeros && !read.offsets,
                        .sparsity = static_cast<Sparsity>(matrix.sparsity),
                        .block_size = matrix.block_size,
                        .input_group_size = matrix.input_group_size};
  ABSL_ASSIGN_OR_RETURN(read.scheme, ResolveScheme(spec, read.n, read.k));
  ABSL_RETURN_IF_ERROR(Validate(read));

  ABSL_ASSIGN_OR_RETURN(std::optional<Tensor> bias, ReadTensor("bias", matrix.bias));
  if (bias) {
    ABSL_ASSIGN_OR_RETURN(bias, WidenBias(*bias, read.experts, read.n));
  }
  return HostMatrix{std::move(read), std::move(bias)};
}

absl::StatusOr<Call> ReadCall(const Weight& weight, const quantd_gemm_args& args) {
  ABSL_ASSIGN_OR_RETURN(Call call, StartCall({&weight}, args));
  GemmOptions& options = call.layers.front().options;
  if (args.has_input_scale != 0) options.input_scale = args.input_scale;
  if (args.has_out_scale != 0) options.out_scale = args.out_scale;
  if (call.expert_ids) {
    ABSL_RETURN_IF_ERROR(CheckShape("expert_ids", *call.expert_ids, {call.x.rows, 1}));
  }
  ABSL_ASSIGN_OR_RETURN(call.mask, ReadOptionalRows("mask", args.mask));
  ABSL_RETURN_IF_ERROR(AddChain(args.top_k, call));

  ABSL_ASSIGN_OR_RETURN(call.bias, ReadOptionalRows("bias", args.bias));
  if (call.bias) {
    const Quantized& outline = weight.outline();
    if (!IsWideFloat(call.bias->dtype)) {
      return InvalidArgument("bias.dtype is ", Name(call.bias->dtype),
                             "; use float16, bfloat16 or float32");
    }
    ABSL_RETURN_IF_ERROR(CheckShape("bias", *call.bias, {MatrixCount(outline), outline.n}));
  }
  if (args.top_k == 0) return call;
  ABSL_ASSIGN_OR_RETURN(call.indices, ReadRows("indices", args.indices));
  if (call.indices->dtype != DType::kInt64 && call.indices->dtype != DType::kInt32) {
    return InvalidArgument("indices.dtype is ", Name(call.indices->dtype), "; use int64 or int32");
  }
  ABSL_RETURN_IF_ERROR(CheckShape("indices", *call.indices, call.chain.y_shape));
  ABSL_RETURN_IF_ERROR(CheckWritable("indices", *call.indices));
  return call;
}

absl::StatusOr<Call> ReadCall(const Weight& up, const Weight& down, const quantd_moe_args& args) {
  if (up.device() != down.device()) {
    return InvalidArgument("up is on device ", up.device(), ", but down on ", down.device(),
                           "; load both on one");
  }
  if (args.activation < 0 || args.activation > QUANTD_CLAMPED_SWIGLU) {
    return InvalidArgument("activation is ", args.activation,
                           "; use a constant such as QUANTD_GATED_GELU, or 0");
  }
  ABSL_ASSIGN_OR_RETURN(Call call, StartCall({&up, &down}, args));
  call.layers.front().nonlinearity =
      static_cast<Nonlinearity>(args.activation != 0 ? args.activation : QUANTD_GATED_SILU);
  if (!call.expert_ids) return InvalidArgument("expert_ids is not set; give the routes, [M, top]");
  ABSL_ASSIGN_OR_RETURN(call.expert_weights, ReadRows("expert_weights", args.expert_weights));
  ABSL_RETURN_IF_ERROR(AddChain(/*top_k=*/0, call));
  return call;
}

absl::StatusOr<Quantized> OutlineOfStack(std::span<const WeightRef> parts) {
  const Quantized& first = parts.front()->outline();
  Quantized stack{.scheme = first.scheme,
                  .k = first.k,
                  .tensor_scale = first.tensor_scale,
                  .input_scale = first.input_scale};
  for (size_t i = 0; i < parts.size(); ++i) {
    const Quantized& part = parts[i]->outline();
    if (part.experts > 0) {
      return absl::FailedPreconditionError(
          absl::StrCat("weights[", i, "] has experts; multiply by each weight on its own"));
    }
    stack.n += part.n;
    if (parts[i]->device() != parts.front()->device() || part.scheme != first.scheme ||
        part.k != first.k || part.input_scale != first.input_scale || stack.n > kMaxRows) {
      return absl::FailedPreconditionError(
          absl::StrCat("weights[", i, "] differs from the first in its device, scheme, K or ",
                       "input_scale, or has too many rows; multiply by each on its own"));
    }
    if (part.tensor_scale != first.tensor_scale) stack.tensor_scale.reset();
  }
  return stack;
}

}  // namespace quantd::library
