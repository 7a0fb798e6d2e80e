#include "client/cpp/loan.h"

#include <algorithm>
#include <optional>

#include "formats/status.h"
#include "wire/wire.h"

namespace quantd::client {
namespace {

// The daemon gives these only when it has finished with the call.
bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
         absl::IsFailedPrecondition(status) || absl::IsPermissionDenied(status) ||
         absl::IsResourceExhausted(status);
}

}  // namespace

bool Loan::Send(const Tensor& tensor, v1::Tensor& message) {
  std::optional<std::pair<uint64_t, int64_t>> place = pool_->Locate(tensor.bytes());
  if (!place) {
    const int64_t size = tensor.size_bytes();
    if (inputs_.empty() || inputs_.back()->memory.size() - filled_bytes_ < size) {
      SegmentLease segment = pool_->Take(connection_, size, INT64_MAX);
      if (segment == nullptr) return false;
      inputs_.push_back(std::move(segment));
      filled_bytes_ = 0;
    }
    const Segment& segment = *inputs_.back();
    CopyBytes(segment.memory.bytes().data() + filled_bytes_, tensor.bytes());
    place.emplace(segment.number, filled_bytes_);
    filled_bytes_ = RoundUp(filled_bytes_ + size, wire::kSegmentAlignment);
  }
  wire::WriteSlice(tensor, wire::SegmentId{pool_->id(), place->first}.Text(), message);
  message.mutable_buffer()->set_offset(place->second);
  return true;
}

std::string Loan::Offer(const Tensor* out) {
  rooms_.clear();
  rooms_ = pool_->TakeOneOfEachSize();
  std::string offer = pool_->id();
  for (const SegmentLease& room : rooms_) absl::StrAppend(&offer, " ", room->number);
  if (const auto place = out != nullptr ? pool_->Locate(out->bytes()) : std::nullopt) {
    out_ = out;
    out_place_ = *place;
    absl::StrAppend(&offer, " ", place->first, ":", place->second, ":", out->size_bytes());
  }
  return offer;
}

void Loan::Spoil() {
  for (const SegmentLease& room : rooms_) room->is_spoiled = true;
  if (out_ != nullptr) pool_->Spoil(out_place_.first);
}

void Loan::Settle(const absl::Status& status) {
  if (status.ok() && !inputs_.empty()) pool_->NoteUse(start_);
  if (status.ok() || IsRefusal(status)) return;
  Spoil();
  // The pool may have gone with the daemon, or with its lease.
  if (absl::IsAborted(status) || absl::IsUnavailable(status)) pool_->Close(/*waits=*/false);
}

SegmentLease Loan::Find(uint64_t number) const {
  const auto found = std::ranges::find(rooms_, number, &Segment::number);
  return found == rooms_.end() ? nullptr : *found;
}

void Loan::Adopt(const wire::SegmentId& id) {
  if (Find(id.number) != nullptr || (out_ != nullptr && id.number == out_place_.first)) return;
  if (SegmentLease segment = pool_->Fetch(connection_, id.number)) {
    rooms_.push_back(std::move(segment));
  }
}

absl::StatusOr<Tensor> Loan::Receive(const wire::SegmentId& id, uint64_t offset, DType dtype,
                                     const Shape& shape) const {
  if (out_ != nullptr && id.number == out_place_.first) {
    return Tensor::Wrap(dtype, shape, out_->bytes(), /*owner=*/nullptr);
  }
  const SegmentLease segment = Find(id.number);
  if (segment == nullptr) return absl::AbortedError("id names a segment that cannot be mapped");
  ABSL_ASSIGN_OR_RETURN(Tensor view, segment->memory.View(offset, dtype, shape, segment));
  return view.size_bytes() >= wire::kLeastViewBytes && pool_->MayHold() ? view : view.Clone();
}

bool Loan::FreeAllRoom() {
  if (!pool_->has_segments()) return false;
  pool_->Close(/*waits=*/true);
  return true;
}

}  // namespace quantd::client
