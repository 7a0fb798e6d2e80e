// The tensors of one call, on their way in and out.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "quantd/v1/service.pb.h"
#include "server/engine/engine.h"
#include "server/rpc/result_rooms.h"
#include "wire/wire.h"

namespace quantd::rpc {

// The key points into `ref`.
absl::StatusOr<engine::WeightKey> ReadKey(const v1::WeightRef& ref,
                                          std::string_view field = "weight");

// Reads the tensors of a request from the message or from buffers, and delivers those of the reply
// as the request asks. `field` is always the path of a message, for errors. The request must
// outlive what was read from it.
class Exchange : public engine::Call {
 public:
  Exchange(engine::Engine& engine, std::function<absl::Status()> check_wanted,
           const engine::Tenant* tenant = nullptr);

  engine::Engine& engine() { return engine_; }
  engine::NewBuffers& new_buffers() { return new_buffers_; }
  // One of the caller's.
  absl::StatusOr<std::shared_ptr<engine::Buffer>> FindBuffer(std::string_view id) const {
    return engine_.buffers().Find(id, tenant());
  }

  // Lets the request name segments, and its results go where `offer` says, unless that is empty.
  void AllowSegments(SegmentTable& table, std::string_view offer);

  // The caller can change a segment during the call. So of the tensors there, only floats and bits
  // (codes and masks) are used in place: no value of theirs is unsafe. Whoever keeps one copies it,
  // and checks the copy. The others, which may be indices, and all of a matrix but its codes are
  // copied here.
  absl::StatusOr<Tensor> Read(const v1::Tensor& message, std::string_view field);
  absl::StatusOr<Tensor> ReadBits(const v1::Tensor& message, std::string_view field);
  absl::StatusOr<Quantized> Read(const v1::Quantized& message, std::string_view field);

  // Lets the reply's tensors take `most_bytes`. `hold` hears of their size before the memory is
  // taken, and may refuse.
  void AllowInline(int64_t most_bytes, std::function<absl::Status(int64_t bytes)> hold);
  // With `prefers_floats`, the default delivery uses `floats` in place of `data`.
  absl::Status SetDelivery(v1::Delivery delivery, bool prefers_floats = false);
  absl::Status Write(const Tensor& tensor, v1::Tensor& message);
  absl::Status Write(const Quantized& matrix, v1::Quantized& message);

  // Makes the reply's buffers last, unless the caller has gone.
  absl::Status Commit();

  absl::Status CheckWanted() const override { return check_wanted_(); }
  absl::Status ExpectResult(int64_t elements, int64_t bytes) override;
  Placement* placement() override { return rooms(); }

 private:
  // What becomes of a tensor in a segment.
  enum class Use : uint8_t { kInPlace, kFloatsInPlace, kCopy };

  absl::StatusOr<Tensor> ReadTensor(const v1::Tensor& message, Use use);
  absl::StatusOr<Tensor> FindSlice(const v1::BufferSlice& slice, DType dtype, const Shape& shape);
  // Null unless the results are to go in segments.
  ResultRooms* rooms();
  absl::StatusOr<Tensor> ReadSlice(const v1::BufferSlice& slice, DType dtype, const Shape& shape);
  bool uses_floats() const { return delivery_ == v1::DELIVERY_FLOATS || prefers_floats_; }
  int64_t InlineBytes(int64_t elements, int64_t bytes) const;
  // Whether a tensor that would add so much to the reply goes in it, or else in a buffer.
  absl::StatusOr<bool> GoesInline(int64_t inline_bytes) const;
  bool SharesInput(const Tensor& tensor) const;

  engine::Engine& engine_;
  const std::function<absl::Status()> check_wanted_;
  engine::NewBuffers new_buffers_;
  SegmentTable* segments_ = nullptr;
  std::optional<ResultRooms> rooms_;
  std::vector<engine::Buffer::Charge> copies_;
  absl::InlinedVector<std::span<const std::byte>, 1> inputs_;
  int64_t slice_bytes_ = 0;
  v1::Delivery delivery_ = v1::DELIVERY_UNSPECIFIED;
  bool prefers_floats_ = false;
  int64_t reply_bytes_ = 0;
  int64_t max_inline_bytes_ = wire::kMaxInlineBytes;
  std::function<absl::Status(int64_t)> hold_inline_;
};

}  // namespace quantd::rpc
