#include "server/rpc/exchange.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "formats/byte_text.h"
#include "formats/status.h"
#include "wire/wire.h"

namespace quantd::rpc {
namespace {

template <typename T>
absl::StatusOr<T> InField(std::string_view field, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Prefixed(absl::StrCat(field, "."), result.status());
}

}  // namespace

absl::StatusOr<engine::WeightKey> ReadKey(const v1::WeightRef& ref, std::string_view field) {
  if (ref.has_id()) return engine::WeightKey{engine::WeightKey::Kind::kId, ref.id()};
  if (ref.has_name()) return engine::WeightKey{engine::WeightKey::Kind::kName, ref.name()};
  return InvalidArgument(field, " has neither an id nor a name; set one of them");
}

Exchange::Exchange(engine::Engine& engine, std::function<absl::Status()> check_wanted,
                   const engine::Tenant* tenant)
    : Call(tenant),
      engine_(engine),
      check_wanted_(std::move(check_wanted)),
      new_buffers_(engine.buffers(), tenant) {}

void Exchange::AllowSegments(SegmentTable& table, std::string_view offer) {
  segments_ = &table;
  if (!offer.empty()) rooms_.emplace(table, offer, tenant());
}

absl::StatusOr<Tensor> Exchange::Read(const v1::Tensor& message, std::string_view field) {
  return InField(field, ReadTensor(message, Use::kFloatsInPlace));
}

absl::StatusOr<Tensor> Exchange::ReadBits(const v1::Tensor& message, std::string_view field) {
  return InField(field, ReadTensor(message, Use::kInPlace));
}

absl::StatusOr<Quantized> Exchange::Read(const v1::Quantized& message, std::string_view field) {
  return InField(field, wire::FromProto(message, [&](const v1::Tensor& part) {
                   return ReadTensor(part, &part == &message.codes() ? Use::kInPlace : Use::kCopy);
                 }));
}

absl::StatusOr<Tensor> Exchange::ReadTensor(const v1::Tensor& message, Use use) {
  ABSL_ASSIGN_OR_RETURN(
      Tensor tensor,
      wire::FromProto(message, /*owner=*/nullptr, std::bind_front(&Exchange::ReadSlice, this)));
  ABSL_RETURN_IF_ERROR(engine_.limits().CheckTensor("shape", tensor.size_bytes()));
  const bool is_float = IsWideFloat(tensor.dtype()) || tensor.dtype() == DType::kE4m3;
  const bool stays = use == Use::kInPlace || (use == Use::kFloatsInPlace && is_float);
  if (!stays && wire::SegmentId::Parse(message.buffer().id())) {
    ABSL_ASSIGN_OR_RETURN(engine::Buffer::Charge charge,
                          engine_.buffers().Reserve("buffer must be copied, which needs",
                                                    tensor.size_bytes(), tenant()));
    copies_.push_back(std::move(charge));
    ABSL_ASSIGN_OR_RETURN(tensor, tensor.Clone());
  }
  inputs_.push_back(tensor.bytes());
  return tensor;
}

absl::StatusOr<Tensor> Exchange::FindSlice(const v1::BufferSlice& slice, DType dtype,
                                           const Shape& shape) {
  const std::optional<wire::SegmentId> id = wire::SegmentId::Parse(slice.id());
  if (!id || segments_ == nullptr) {
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<engine::Buffer> buffer, FindBuffer(slice.id()));
    return buffer->View(slice.offset(), dtype, shape);
  }
  ABSL_ASSIGN_OR_RETURN(const auto pool, segments_->Find(id->pool, tenant()));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Segment> segment, pool->Find(id->number));
  return segment->memory.View(slice.offset(), dtype, shape, segment);
}

absl::StatusOr<Tensor> Exchange::ReadSlice(const v1::BufferSlice& slice, DType dtype,
                                           const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, FindSlice(slice, dtype, shape));
  // A short request could name one large buffer over and over.
  slice_bytes_ += tensor.size_bytes();
  if (slice_bytes_ > engine_.limits().max_buffer_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "id brings the request's tensors to ", ByteText(slice_bytes_), ", more than the ",
        ByteText(engine_.limits().max_buffer_bytes), " that buffers may hold; split the request"));
  }
  return tensor;
}

void Exchange::AllowInline(int64_t most_bytes, std::function<absl::Status(int64_t)> hold) {
  max_inline_bytes_ = most_bytes;
  hold_inline_ = std::move(hold);
}

absl::Status Exchange::SetDelivery(v1::Delivery delivery, bool prefers_floats) {
  if (!v1::Delivery_IsValid(delivery)) {
    return wire::UnknownEnum("delivery", delivery, *v1::Delivery_descriptor());
  }
  delivery_ = delivery;
  prefers_floats_ = prefers_floats;
  return absl::OkStatus();
}

int64_t Exchange::InlineBytes(int64_t elements, int64_t bytes) const {
  return uses_floats() ? elements * SizeOf(DType::kFloat32) : bytes;
}

absl::StatusOr<bool> Exchange::GoesInline(int64_t inline_bytes) const {
  if (inline_bytes == 0) return true;
  const bool fits = reply_bytes_ + inline_bytes <= max_inline_bytes_;
  if (delivery_ == v1::DELIVERY_FLOATS && !fits) {
    return InvalidArgument("delivery is DELIVERY_FLOATS, but the reply would take at least ",
                           ByteText(reply_bytes_ + inline_bytes), " and may take ",
                           ByteText(max_inline_bytes_), "; leave it out");
  }
  if (!fits || delivery_ == v1::DELIVERY_BUFFER) return false;
  ABSL_RETURN_IF_ERROR(hold_inline_ ? hold_inline_(reply_bytes_ + inline_bytes) : absl::OkStatus());
  return true;
}

ResultRooms* Exchange::rooms() {
  return rooms_ && delivery_ == v1::DELIVERY_UNSPECIFIED && !prefers_floats_ ? &*rooms_ : nullptr;
}

absl::Status Exchange::ExpectResult(int64_t elements, int64_t bytes) {
  if (rooms() != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const bool has_room, rooms()->Expect(bytes));
    if (has_room) return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const bool is_inline, GoesInline(InlineBytes(elements, bytes)));
  return is_inline ? absl::OkStatus() : new_buffers_.ReserveResults(bytes);
}

bool Exchange::SharesInput(const Tensor& tensor) const {
  const std::less<> before;
  const std::byte* start = tensor.bytes().data();
  return std::ranges::any_of(inputs_, [&](std::span<const std::byte> input) {
    return !before(start, input.data()) && before(start, input.data() + input.size());
  });
}

absl::Status Exchange::Write(const Tensor& tensor, v1::Tensor& message) {
  ABSL_RETURN_IF_ERROR(engine_.limits().CheckTensor("a result", tensor.size_bytes()));
  if (rooms() != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const bool is_delivered, rooms()->Deliver(tensor, message));
    if (is_delivered) return absl::OkStatus();
  }
  const int64_t inline_bytes = InlineBytes(tensor.size(), tensor.size_bytes());
  ABSL_ASSIGN_OR_RETURN(const bool is_inline, GoesInline(inline_bytes));
  if (is_inline) {
    reply_bytes_ += inline_bytes;
    if (uses_floats()) return wire::WriteFloats(tensor, message);
    wire::WriteData(tensor, message);
    return absl::OkStatus();
  }
  // A codec may pass an input through. The buffer outlives the request, and must not keep a range
  // of the caller's buffer in use.
  ABSL_ASSIGN_OR_RETURN(const Tensor kept, SharesInput(tensor) ? tensor.Clone() : tensor);
  ABSL_ASSIGN_OR_RETURN(const std::string id, new_buffers_.AddResult(kept));
  wire::WriteSlice(tensor, id, message);
  return absl::OkStatus();
}

absl::Status Exchange::Write(const Quantized& matrix, v1::Quantized& message) {
  return wire::ToProto(
      matrix, [&](const Tensor& tensor, v1::Tensor& part) { return Write(tensor, part); }, message);
}

absl::Status Exchange::Commit() {
  if (!new_buffers_.empty() || (rooms_ && rooms_->has_new_segments())) {
    ABSL_RETURN_IF_ERROR(CheckWanted());
  }
  new_buffers_.Keep();
  if (rooms_) rooms_->Keep();
  return absl::OkStatus();
}

}  // namespace quantd::rpc
