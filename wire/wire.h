// Conversion between the messages of quantd.v1 and the types of formats/, for both ends of a call.
//
// Messages are untrusted. A failure's message starts with the name of the field at fault, so that
// a caller can put the rest of the path before it.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "formats/presets.h"
#include "formats/quantized.h"
#include "quantd/v1/quantized.pb.h"
#include "quantd/v1/tensor.pb.h"

namespace quantd::wire {

// The most tensor bytes in one message. gRPC's default limit is 4 MiB, which leaves room for the
// rest of the message.
inline constexpr int64_t kMaxInlineBytes = 3 << 20;
// The bytes in one message of WriteBuffer or ReadBuffer.
inline constexpr size_t kChunkBytes = 1 << 20;
// A float holds every integer up to this.
inline constexpr int64_t kMaxExactInteger = 1 << 24;

// How each end reaches the elements of tensors, which may lie in buffers.
using SliceReader =
    absl::FunctionRef<absl::StatusOr<Tensor>(const v1::BufferSlice&, DType, const Shape&)>;
using TensorReader = absl::FunctionRef<absl::StatusOr<Tensor>(const v1::Tensor&)>;
using TensorWriter = absl::FunctionRef<absl::Status(const Tensor&, v1::Tensor&)>;

// The refusal of a number that is no value of the enum `type`.
absl::Status UnknownEnum(std::string_view field, int value,
                         const google::protobuf::EnumDescriptor& type);

// Nothing for DATA_TYPE_UNSPECIFIED.
absl::StatusOr<std::optional<DType>> FromProto(v1::DataType dtype, std::string_view field);
v1::DataType ToProto(DType dtype);

absl::StatusOr<Sparsity> FromProto(v1::Sparsity sparsity);
v1::Sparsity ToProto(Sparsity sparsity);

absl::StatusOr<SchemeSpec> FromProto(const v1::Scheme& scheme);
v1::Scheme ToProto(const SchemeSpec& spec);
v1::Scheme ToProto(const Scheme& scheme);

// A tensor in `data` points into `message`, which `owner` keeps alive (null if the caller does).
absl::StatusOr<Tensor> FromProto(const v1::Tensor& message, std::shared_ptr<const void> owner,
                                 SliceReader read_slice);

// The three ways to send a tensor.
void WriteData(const Tensor& tensor, v1::Tensor& message);
void WriteSlice(const Tensor& tensor, std::string_view buffer_id, v1::Tensor& message);
// Refuses an integer that a float cannot hold.
absl::Status WriteFloats(const Tensor& tensor, v1::Tensor& message);

// The result has passed Validate.
absl::StatusOr<Quantized> FromProto(const v1::Quantized& message, TensorReader read);
absl::Status ToProto(const Quantized& matrix, TensorWriter write, v1::Quantized& message);

}  // namespace quantd::wire
