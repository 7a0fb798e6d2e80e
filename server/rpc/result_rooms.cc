#include "server/rpc/result_rooms.h"

#include <algorithm>
#include <utility>

#include "formats/status.h"
#include "wire/wire.h"

namespace quantd::rpc {
namespace {

int64_t SegmentSize(const std::shared_ptr<const Segment>& segment) {
  return segment->memory.size();
}

}  // namespace

ResultRooms::~ResultRooms() {
  for (const Room& room : rooms_) {
    if (room.is_new && !(is_kept_ && room.is_delivered)) pool_->Release(room.segment->number);
  }
}

bool ResultRooms::has_new_segments() const { return std::ranges::any_of(rooms_, &Room::is_new); }

absl::Status ResultRooms::ReadOffer() {
  ABSL_ASSIGN_OR_RETURN(const wire::Offer offer, wire::Offer::Parse(offer_text_));
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<SegmentPool> pool, table_.Find(offer.pool, tenant_));
  std::vector<std::shared_ptr<const Segment>> unused;
  for (const uint64_t number : offer.segments) {
    ABSL_ASSIGN_OR_RETURN(unused.emplace_back(), pool->Find(number));
  }
  std::ranges::sort(unused, {}, SegmentSize);
  std::vector<Room> rooms;
  for (const auto& [number, offset, size] : offer.places) {
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Segment> segment, pool->Find(number));
    const uint64_t most = segment->memory.bytes().size();
    if (offset > most || size > most - offset) {
      return InvalidArgument("segments has a place of ", size, " bytes from ", offset,
                             ", which passes the end of the segment; stay within its ", most);
    }
    rooms.push_back({.segment = std::move(segment),
                     .begin = static_cast<int64_t>(offset),
                     .end = static_cast<int64_t>(offset + size),
                     .is_exact = true});
  }
  pool_ = std::move(pool);
  unused_ = std::move(unused);
  rooms_ = std::move(rooms);
  return absl::OkStatus();
}

absl::StatusOr<ResultRooms::Room*> ResultRooms::RoomFor(int64_t bytes) {
  const bool is_large = bytes >= wire::kLeastSegmentTensorBytes;
  if (is_large && pool_ == nullptr) {
    ABSL_RETURN_IF_ERROR(ReadOffer());
  }
  if (bytes == 0) return nullptr;
  for (Room& room : rooms_) {
    const int64_t left = room.end - room.next;
    if (room.is_exact ? left == bytes : left >= bytes) return &room;
  }
  return is_large ? OpenRoom(bytes) : nullptr;
}

ResultRooms::Room* ResultRooms::OpenRoom(int64_t bytes) {
  // A caller offers one segment of each size, so only those of different sizes are offered again.
  int64_t size = SegmentPool::SizeFor(bytes);
  const auto has_size = [&](const Room& room) { return !room.is_exact && room.end == size; };
  while (std::ranges::any_of(rooms_, has_size)) size = SegmentPool::SizeFor(size + 1);

  const auto fitting = std::ranges::lower_bound(unused_, bytes, {}, SegmentSize);
  Room room;
  if (fitting == unused_.end() || SegmentSize(*fitting) > wire::kMostOversize * size) {
    room.segment = pool_->Issue(size, tenant_).value_or(nullptr);
    room.is_new = room.segment != nullptr;
  }
  if (!room.is_new) {
    if (fitting == unused_.end()) return nullptr;
    room.segment = std::move(*fitting);
    unused_.erase(fitting);
  }
  room.end = SegmentSize(room.segment);
  return &rooms_.emplace_back(std::move(room));
}

absl::StatusOr<bool> ResultRooms::Expect(int64_t bytes) {
  ABSL_ASSIGN_OR_RETURN(const Room* room, RoomFor(bytes));
  return room != nullptr;
}

std::optional<Tensor> ResultRooms::Place(DType dtype, const Shape& shape) {
  const int64_t bytes = ByteSize(dtype, shape).value_or(0);
  Room* room = RoomFor(bytes).value_or(nullptr);
  if (room == nullptr || room->next % SizeOf(dtype) != 0) return std::nullopt;
  absl::StatusOr<Tensor> tensor =
      room->segment->memory.View(room->next, dtype, shape, room->segment);
  if (!tensor.ok()) return std::nullopt;
  room->next = std::min(RoundUp(room->next + bytes, wire::kSegmentAlignment), room->end);
  return *std::move(tensor);
}

absl::StatusOr<bool> ResultRooms::Deliver(const Tensor& tensor, v1::Tensor& message) {
  const auto point_at = [&](const Tensor& placed) {
    for (Room& room : rooms_) {
      const std::optional<int64_t> offset = room.segment->memory.OffsetOf(placed.bytes());
      if (!offset || *offset < room.begin || *offset + placed.size_bytes() > room.next) continue;
      wire::WriteSlice(placed, wire::SegmentId{pool_->id(), room.segment->number}.Text(), message);
      message.mutable_buffer()->set_offset(*offset);
      room.is_delivered = true;
      return true;
    }
    return false;
  };
  if (tensor.size() > 0 && point_at(tensor)) return true;
  ABSL_RETURN_IF_ERROR(Expect(tensor.size_bytes()).status());
  std::optional<Tensor> copy = Place(tensor.dtype(), tensor.shape());
  if (!copy) return false;
  CopyBytes(copy->mutable_data<std::byte>(), tensor.bytes());
  return point_at(*copy);
}

}  // namespace quantd::rpc
