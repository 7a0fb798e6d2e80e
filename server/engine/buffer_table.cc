#include "server/engine/buffer_table.h"

#include <algorithm>
#include <utility>

#include "formats/byte_text.h"
#include "formats/status.h"
#include "server/engine/random_id.h"

namespace quantd::engine {

BufferTable::BufferTable(uint64_t capacity_bytes, std::chrono::duration<double> lease,
                         int64_t max_buffers)
    : max_buffers_(max_buffers),
      budget_(capacity_bytes),
      sweeper_(lease / 8, [this, lease = std::chrono::ceil<Clock::duration>(lease)] {
        DeleteIdleSince(Clock::now() - lease);
      }) {}

absl::StatusOr<std::shared_ptr<Buffer>> BufferTable::Find(std::string_view id) const {
  if (id.empty()) return InvalidArgument("id is empty; use the one that CreateBuffer gave");
  const std::scoped_lock lock(mutex_);
  if (const auto found = buffers_.find(id); found != buffers_.end()) return found->second;
  return absl::AbortedError(
      absl::StrCat("id is ", Quoted(id),
                   ", which is no buffer of this daemon: it was deleted, its lease ran out, or the "
                   "call was routed elsewhere; start the operation again, and send one "
                   "quantd-route value with all its calls"));
}

// Here and below, memory is freed after the lock is released: unmapping gigabytes takes a while.
void BufferTable::Delete(std::string_view id) {
  decltype(buffers_)::node_type deleted;
  const std::scoped_lock lock(mutex_);
  deleted = buffers_.extract(id);
}

void BufferTable::DeleteIdleSince(Clock::time_point time) {
  std::vector<std::shared_ptr<Buffer>> deleted;
  const std::scoped_lock lock(mutex_);
  absl::erase_if(buffers_, [&](const auto& entry) {
    // A further owner has found the buffer, and is about to use it.
    if (entry.second.use_count() > 1 || !entry.second->IdleSince(time)) return false;
    deleted.push_back(entry.second);
    ++expired_;
    return true;
  });
}

size_t BufferTable::count() const {
  const std::scoped_lock lock(mutex_);
  return buffers_.size();
}

absl::StatusOr<Budget::Reservation> BufferTable::Reserve(std::string_view what, uint64_t bytes) {
  if (std::optional<Budget::Reservation> share = budget_.Reserve(bytes)) return *std::move(share);
  return absl::ResourceExhaustedError(
      absl::StrCat(what, " ", bytes, " bytes, but ", ByteText(budget_.capacity() - budget_.used()),
                   " of the ", ByteText(budget_.capacity()),
                   " for buffers is free; delete buffers, or raise the daemon's "
                   "--max-buffer-bytes"));
}

absl::StatusOr<std::string> BufferTable::Insert(std::shared_ptr<Buffer> buffer) {
  std::string id = RandomId();
  const std::scoped_lock lock(mutex_);
  if (std::ssize(buffers_) >= max_buffers_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the daemon holds ", max_buffers_,
        " buffers, which is the most; delete those not in use, or raise its --max-buffers"));
  }
  buffers_[id] = std::move(buffer);
  return id;
}

NewBuffers::~NewBuffers() {
  for (const std::string& id : ids_) table_.Delete(id);
}

absl::StatusOr<std::string> NewBuffers::AddScratch(uint64_t size_bytes) {
  if (size_bytes == 0) return InvalidArgument("size_bytes is 0; a buffer needs at least 1");
  ABSL_ASSIGN_OR_RETURN(Budget::Reservation share,
                        table_.Reserve("size_bytes asks for", size_bytes));
  ABSL_ASSIGN_OR_RETURN(Tensor memory,
                        Tensor::Zeros(DType::kUInt8, {static_cast<int64_t>(size_bytes)}));
  return Add(Buffer::Kind::kScratch, std::move(memory), std::move(share));
}

absl::Status NewBuffers::ReserveResults(uint64_t bytes) {
  reserved_.reset();
  ABSL_ASSIGN_OR_RETURN(reserved_, table_.Reserve("the result needs", bytes));
  return absl::OkStatus();
}

absl::StatusOr<std::string> NewBuffers::AddResult(const Tensor& tensor) {
  const uint64_t bytes = tensor.bytes().size();
  if (!reserved_ || reserved_->bytes() < bytes) {
    ABSL_RETURN_IF_ERROR(ReserveResults(bytes));
  }
  ABSL_ASSIGN_OR_RETURN(Tensor own, bytes <= kMostSharedBytes ? tensor.Clone() : tensor);
  return Add(Buffer::Kind::kResult, std::move(own), reserved_->Split(bytes));
}

absl::StatusOr<std::string> NewBuffers::Add(Buffer::Kind kind, Tensor memory,
                                            Budget::Reservation reservation) {
  ABSL_ASSIGN_OR_RETURN(std::string id, table_.Insert(std::make_shared<Buffer>(
                                            kind, std::move(memory), std::move(reservation))));
  ids_.push_back(id);
  return id;
}

}  // namespace quantd::engine
