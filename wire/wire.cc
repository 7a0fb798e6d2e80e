#include "wire/wire.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_join.h"
#include "formats/experts.h"
#include "formats/status.h"
#include "formats/validate.h"

namespace quantd::wire {
namespace {

// In the order of DType and of Sparsity.
constexpr v1::DataType kDataTypes[] = {
    v1::DATA_TYPE_FLOAT32, v1::DATA_TYPE_FLOAT16, v1::DATA_TYPE_BFLOAT16,
    v1::DATA_TYPE_E4M3,    v1::DATA_TYPE_INT8,    v1::DATA_TYPE_UINT8,
    v1::DATA_TYPE_INT16,   v1::DATA_TYPE_INT32,   v1::DATA_TYPE_INT64};
constexpr v1::Sparsity kSparsities[] = {v1::SPARSITY_UNSPECIFIED, v1::SPARSITY_TWO_OF_FOUR,
                                        v1::SPARSITY_BLOCK};

// Calls visit(T{}) with the C++ type of an integer `dtype`.
template <typename Visit>
absl::Status VisitInteger(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kUInt8:
      return visit(uint8_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kInt32:
      return visit(int32_t{});
    default:
      return visit(int64_t{});
  }
}

bool IsFloat(DType dtype) { return IsWideFloat(dtype) || dtype == DType::kE4m3; }

absl::StatusOr<Tensor> FromFloats(const google::protobuf::RepeatedField<float>& floats, DType dtype,
                                  const Shape& shape, int64_t count) {
  if (floats.size() != count) {
    return InvalidArgument("floats has ", floats.size(), " numbers, but shape ", ShapeText(shape),
                           " takes ", count, "; correct the shape or the numbers");
  }
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, shape));
  if (IsFloat(dtype)) {
    for (int i = 0; i < count; ++i) StoreFloat(dtype, tensor.mutable_data(), i, floats[i]);
    return tensor;
  }
  ABSL_RETURN_IF_ERROR(VisitInteger(dtype, [&]<typename T>(T) {
    const int64_t low = std::max<int64_t>(std::numeric_limits<T>::min(), -kMaxExactInteger);
    const int64_t high = std::min<int64_t>(std::numeric_limits<T>::max(), kMaxExactInteger);
    for (int i = 0; i < count; ++i) {
      const float value = floats[i];
      if (value != std::trunc(value) || value < static_cast<float>(low) ||
          value > static_cast<float>(high)) {
        return InvalidArgument("floats[", i, "] is ", value, "; for ", Name(dtype),
                               " use whole numbers from ", low, " to ", high, ", or send data");
      }
      tensor.mutable_data<T>()[i] = static_cast<T>(value);
    }
    return absl::OkStatus();
  }));
  return tensor;
}

void WriteHeader(const Tensor& tensor, v1::Tensor& message) {
  message.set_dtype(ToProto(tensor.dtype()));
  message.mutable_shape()->Assign(tensor.shape().begin(), tensor.shape().end());
}

// The field of v1::Quantized that carries an optional tensor.
const google::protobuf::FieldDescriptor* Descriptor(const QuantizedField& field) {
  return v1::Quantized::descriptor()->FindFieldByName(field.name);
}

TensorScale FromProto(const v1::TensorScale& scale) { return {scale.value(), scale.divides()}; }

void ToProto(const TensorScale& scale, v1::TensorScale& message) {
  message.set_value(scale.value);
  message.set_divides(scale.divides);
}

}  // namespace

absl::Status UnknownEnum(std::string_view field, int value,
                         const google::protobuf::EnumDescriptor& type) {
  std::vector<std::string_view> names;
  names.reserve(type.value_count());
  for (int i = 0; i < type.value_count(); ++i) names.push_back(type.value(i)->name());
  return InvalidArgument(field, " is ", value, ", which is no ", type.name(), "; use one of ",
                         absl::StrJoin(names, ", "));
}

absl::StatusOr<std::optional<DType>> FromProto(v1::DataType dtype, std::string_view field) {
  if (dtype == v1::DATA_TYPE_UNSPECIFIED) return std::nullopt;
  const auto* found = std::ranges::find(kDataTypes, dtype);
  if (found == std::end(kDataTypes)) return UnknownEnum(field, dtype, *v1::DataType_descriptor());
  return static_cast<DType>(found - kDataTypes);
}

v1::DataType ToProto(DType dtype) { return kDataTypes[static_cast<int>(dtype)]; }

absl::StatusOr<Sparsity> FromProto(v1::Sparsity sparsity) {
  const auto* found = std::ranges::find(kSparsities, sparsity);
  if (found == std::end(kSparsities)) {
    return UnknownEnum("scheme.sparsity", sparsity, *v1::Sparsity_descriptor());
  }
  return static_cast<Sparsity>(found - kSparsities);
}

v1::Sparsity ToProto(Sparsity sparsity) { return kSparsities[static_cast<int>(sparsity)]; }

absl::StatusOr<SchemeSpec> FromProto(const v1::Scheme& scheme) {
  SchemeSpec spec{.name = scheme.name(),
                  .group_size = scheme.group_size(),
                  .block_size = scheme.block_size(),
                  .input_group_size = scheme.input_group_size()};
  if (scheme.has_symmetric()) spec.symmetric = scheme.symmetric();
  ABSL_ASSIGN_OR_RETURN(spec.sparsity, FromProto(scheme.sparsity()));
  return spec;
}

v1::Scheme ToProto(const SchemeSpec& spec) {
  v1::Scheme message;
  message.set_name(spec.name);
  message.set_group_size(spec.group_size);
  if (spec.symmetric) message.set_symmetric(*spec.symmetric);
  message.set_sparsity(ToProto(spec.sparsity));
  message.set_block_size(spec.block_size);
  message.set_input_group_size(spec.input_group_size);
  return message;
}

v1::Scheme ToProto(const Scheme& scheme) { return ToProto(SpecOf(scheme)); }

absl::StatusOr<Tensor> FromProto(const v1::Tensor& message, std::shared_ptr<const void> owner,
                                 SliceReader read_slice) {
  absl::InlinedVector<std::string_view, 3> carriers;
  if (!message.data().empty()) carriers.emplace_back("data");
  if (!message.floats().empty()) carriers.emplace_back("floats");
  if (message.has_buffer()) carriers.emplace_back("buffer");
  if (carriers.size() > 1) {
    return InvalidArgument(absl::StrJoin(carriers, " and "), " are set; use only one");
  }
  ABSL_ASSIGN_OR_RETURN(const std::optional<DType> named, FromProto(message.dtype(), "dtype"));
  const DType dtype = named.value_or(DType::kFloat32);
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ByteSize(dtype, message.shape()));
  Shape shape(message.shape().begin(), message.shape().end());

  if (!message.floats().empty()) {
    return FromFloats(message.floats(), dtype, shape, size / SizeOf(dtype));
  }
  if (carriers.empty() && size > 0) {
    return InvalidArgument("data is empty, but shape ", ShapeText(shape), " has ",
                           size / SizeOf(dtype), " elements; set data, floats or buffer");
  }
  if (!named && !carriers.empty()) {
    return InvalidArgument("dtype is not set; name the type of the bytes in ", carriers.front());
  }
  if (!message.has_buffer()) {
    return Tensor::Wrap(dtype, std::move(shape), std::as_bytes(std::span(message.data())),
                        std::move(owner));
  }
  if (message.buffer().offset() % SizeOf(dtype) != 0) {
    return InvalidArgument("buffer.offset is ", message.buffer().offset(), "; for ", Name(dtype),
                           " use a multiple of ", SizeOf(dtype));
  }
  absl::StatusOr<Tensor> tensor = read_slice(message.buffer(), dtype, shape);
  ABSL_RETURN_IF_ERROR(Prefixed("buffer.", tensor.status()));
  return tensor;
}

void WriteData(const Tensor& tensor, v1::Tensor& message) {
  WriteHeader(tensor, message);
  message.set_data(std::string_view(tensor.data<char>(), tensor.bytes().size()));
}

void WriteSlice(const Tensor& tensor, std::string_view buffer_id, v1::Tensor& message) {
  WriteHeader(tensor, message);
  message.mutable_buffer()->set_id(buffer_id);
}

absl::Status WriteFloats(const Tensor& tensor, v1::Tensor& message) {
  WriteHeader(tensor, message);
  if (IsFloat(tensor.dtype())) {
    for (int64_t i = 0; i < tensor.size(); ++i) message.add_floats(tensor.FloatAt(i));
    return absl::OkStatus();
  }
  return VisitInteger(tensor.dtype(), [&]<typename T>(T) {
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const auto value = int64_t{tensor.data<T>()[i]};
      if (value < -kMaxExactInteger || value > kMaxExactInteger) {
        return InvalidArgument("floats cannot hold ", value,
                               ", which is beyond 2^24; use another delivery than DELIVERY_FLOATS");
      }
      message.add_floats(static_cast<float>(value));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<Quantized> FromProto(const v1::Quantized& message, TensorReader read) {
  const int rank = message.shape_size();
  if (rank != 2 && rank != 3) {
    return InvalidArgument("shape has ", rank, " extents; use [N, K], or [E, N, K] for experts");
  }
  ABSL_RETURN_IF_ERROR(ByteSize(DType::kUInt8, message.shape()).status());
  Quantized matrix{.n = message.shape(rank - 2), .k = message.shape(rank - 1)};
  if (rank == 3) {
    matrix.experts = message.shape(0);
    ABSL_RETURN_IF_ERROR(CheckExpertShape({matrix.experts, matrix.n, matrix.k}));
  }
  ABSL_ASSIGN_OR_RETURN(SchemeSpec spec, FromProto(message.scheme()));
  if (!spec.symmetric) spec.symmetric = !message.has_zeros() && !message.has_offsets();
  ABSL_ASSIGN_OR_RETURN(matrix.scheme, ResolveScheme(spec, matrix.n, matrix.k));

  const auto read_field = [&](std::string_view name, const v1::Tensor& field) {
    absl::StatusOr<Tensor> tensor = read(field);
    return tensor.ok() ? tensor : Prefixed(absl::StrCat(name, "."), tensor.status());
  };
  if (!message.has_codes()) return InvalidArgument("codes is not set; every matrix needs them");
  ABSL_ASSIGN_OR_RETURN(matrix.codes, read_field("codes", message.codes()));
  const google::protobuf::Reflection& reflection = *v1::Quantized::GetReflection();
  for (const QuantizedField& field : kOptionalTensors) {
    if (!reflection.HasField(message, Descriptor(field))) continue;
    const auto& tensor = google::protobuf::DownCastMessage<v1::Tensor>(
        reflection.GetMessage(message, Descriptor(field)));
    ABSL_ASSIGN_OR_RETURN(matrix.*field.member, read_field(field.name, tensor));
  }
  if (message.has_tensor_scale()) matrix.tensor_scale = FromProto(message.tensor_scale());
  if (message.has_input_scale()) matrix.input_scale = FromProto(message.input_scale());
  ABSL_RETURN_IF_ERROR(Validate(matrix));
  return matrix;
}

absl::Status ToProto(const Quantized& matrix, TensorWriter write, v1::Quantized& message) {
  *message.mutable_scheme() = ToProto(matrix.scheme);
  for (const int64_t extent : ShapeOf(matrix)) message.add_shape(extent);
  ABSL_RETURN_IF_ERROR(write(matrix.codes, *message.mutable_codes()));
  for (const QuantizedField& field : kOptionalTensors) {
    const std::optional<Tensor>& tensor = matrix.*field.member;
    if (!tensor) continue;
    auto* target = google::protobuf::DownCastMessage<v1::Tensor>(
        v1::Quantized::GetReflection()->MutableMessage(&message, Descriptor(field)));
    ABSL_RETURN_IF_ERROR(write(*tensor, *target));
  }
  if (matrix.tensor_scale) ToProto(*matrix.tensor_scale, *message.mutable_tensor_scale());
  if (matrix.input_scale) ToProto(*matrix.input_scale, *message.mutable_input_scale());
  return absl::OkStatus();
}

}  // namespace quantd::wire
