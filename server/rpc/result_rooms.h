// Puts the results of one call in the segments that its caller has offered.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/placement.h"
#include "quantd/v1/tensor.pb.h"
#include "server/rpc/segment_pool.h"

namespace quantd::rpc {

// Used by one thread at a time. The segments that it has added are released again, but for those
// that hold a result when the call gets as far as Keep.
class ResultRooms final : public Placement {
 public:
  // `offer` must outlive this. It is not read unless a result is large.
  ResultRooms(SegmentTable& table, std::string_view offer, const engine::Tenant* tenant)
      : table_(table), offer_text_(offer), tenant_(tenant) {}
  ResultRooms(const ResultRooms&) = delete;
  ResultRooms& operator=(const ResultRooms&) = delete;
  ~ResultRooms();

  // Whether Place will succeed for so many bytes. It fails if the offer is bad.
  absl::StatusOr<bool> Expect(int64_t bytes);
  std::optional<Tensor> Place(DType dtype, const Shape& shape) override;
  // Points `message` at `tensor`, which is copied unless it was placed. False if there is no room.
  absl::StatusOr<bool> Deliver(const Tensor& tensor, v1::Tensor& message);

  bool has_new_segments() const;
  void Keep() { is_kept_ = true; }

 private:
  // Bytes `begin` to `end` of a segment, which are taken up to `next`.
  struct Room {
    std::shared_ptr<const Segment> segment;
    int64_t begin = 0;
    int64_t end = 0;
    int64_t next = begin;
    bool is_exact = false;  // It is for one tensor that fills it.
    bool is_new = false;
    bool is_delivered = false;
  };

  absl::Status ReadOffer();
  // Null if there is none.
  absl::StatusOr<Room*> RoomFor(int64_t bytes);
  Room* OpenRoom(int64_t bytes);

  SegmentTable& table_;
  const std::string_view offer_text_;
  const engine::Tenant* const tenant_;
  std::shared_ptr<SegmentPool> pool_;                   // Null until the offer has been read.
  std::vector<std::shared_ptr<const Segment>> unused_;  // The smallest first.
  std::vector<Room> rooms_;
  bool is_kept_ = false;
};

}  // namespace quantd::rpc
