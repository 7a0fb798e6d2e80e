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

absl::StatusOr<std::shared_ptr<Buffer>> BufferTable::Find(std::string_view id,
                                                          const Tenant* tenant) const {
  if (id.empty()) return InvalidArgument("id is empty; use the one that CreateBuffer gave");
  const std::scoped_lock lock(mutex_);
  const auto found = buffers_.find(id);
  if (found != buffers_.end() && found->second->BelongsTo(tenant)) return found->second;
  return absl::AbortedError(absl::StrCat(
      "id is ", Quoted(id),
      ", which is no buffer of this daemon: it was deleted, its lease ran out, it is "
      "another caller's, or the call was routed elsewhere; start the operation again, and send one "
      "quantd-route value with all its calls"));
}

// Here and below, memory is freed after the lock is released: unmapping gigabytes takes a while.
void BufferTable::Delete(std::string_view id, const Tenant* tenant) {
  decltype(buffers_)::node_type deleted;
  const std::scoped_lock lock(mutex_);
  const auto found = buffers_.find(id);
  if (found != buffers_.end() && found->second->BelongsTo(tenant)) {
    deleted = buffers_.extract(found);
  }
}

void BufferTable::DeleteIdleSince(Clock::time_point time) {
  std::vector<std::shared_ptr<Buffer>> deleted;
  const std::scoped_lock lock(mutex_);
  absl::erase_if(buffers_, [&](const auto& entry) {
    // Another reference means that a call has found the buffer, and is about to use it.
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

absl::StatusOr<Buffer::Charge> BufferTable::Reserve(std::string_view what, uint64_t bytes,
                                                    const Tenant* tenant) {
  std::optional<Budget::Reservation> owners_bytes;
  std::unique_lock lock(mutex_, std::defer_lock);
  if (tenant != nullptr) {
    // Otherwise a tenant's concurrent calls could be counted in one budget and not yet in the
    // other.
    lock.lock();
    Budget& own = tenant->usage->buffer_bytes;
    const int64_t most = tenant->max_buffer_bytes.value_or(FairShare(own.used(), budget_.free()));
    owners_bytes = own.Reserve(bytes, most);
    if (!owners_bytes) {
      const std::string excess =
          absl::StrCat("has ", ByteText(own.used()), " in buffers and ", what, " ", bytes,
                       " bytes, but it may have ", ByteText(most));
      return tenant->max_buffer_bytes
                 ? tenant->OverLimit(excess, "delete buffers", "max-buffer-bytes")
                 : tenant->OverShare(excess, "delete buffers, give its token a max-buffer-bytes",
                                     "--max-buffer-bytes");
    }
  }
  if (std::optional<Budget::Reservation> share = budget_.Reserve(bytes)) {
    return Buffer::Charge{*std::move(share), tenant == nullptr ? nullptr : tenant->usage,
                          std::move(owners_bytes)};
  }
  return absl::ResourceExhaustedError(
      absl::StrCat(what, " ", bytes, " bytes, but ", ByteText(budget_.capacity() - budget_.used()),
                   " of the ", ByteText(budget_.capacity()),
                   " for buffers is free; delete buffers, or raise the daemon's "
                   "--max-buffer-bytes"));
}

absl::StatusOr<Budget::Reservation> BufferTable::ReserveCount(const Tenant& tenant) const {
  Budget& own = tenant.usage->buffers;
  const int64_t most = FairCount(own.used(), max_buffers_ - static_cast<int64_t>(count()));
  if (std::optional<Budget::Reservation> one = own.Reserve(1, most)) return *std::move(one);
  return tenant.OverShare(absl::StrCat("may have ", most, " buffers"), "delete those not in use",
                          "--max-buffers");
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
  for (const std::string& id : ids_) table_.Delete(id, tenant_);
}

absl::StatusOr<std::string> NewBuffers::AddScratch(uint64_t size_bytes) {
  if (size_bytes == 0) return InvalidArgument("size_bytes is 0; a buffer needs at least 1");
  ABSL_ASSIGN_OR_RETURN(Buffer::Charge charge,
                        table_.Reserve("size_bytes asks for", size_bytes, tenant_));
  const auto size = static_cast<int64_t>(size_bytes);
  // A block's old contents cannot leak, since a buffer knows which of its bytes were written.
  const std::optional<Tensor> block =
      table_.blocks_ ? table_.blocks_->Place(DType::kUInt8, {size}) : std::nullopt;
  ABSL_ASSIGN_OR_RETURN(Tensor memory, block ? *block : Tensor::Zeros(DType::kUInt8, {size}));
  return Add(Buffer::Kind::kScratch, std::move(memory), std::move(charge));
}

absl::Status NewBuffers::ReserveResults(uint64_t bytes) {
  reserved_.reset();
  ABSL_ASSIGN_OR_RETURN(reserved_, table_.Reserve("the result needs", bytes, tenant_));
  return absl::OkStatus();
}

absl::StatusOr<std::string> NewBuffers::AddResult(const Tensor& tensor) {
  const uint64_t bytes = tensor.bytes().size();
  if (!reserved_ || reserved_->bytes.bytes() < bytes) {
    ABSL_RETURN_IF_ERROR(ReserveResults(bytes));
  }
  ABSL_ASSIGN_OR_RETURN(Tensor own, bytes <= kMostSharedBytes ? tensor.Clone() : tensor);
  Buffer::Charge charge{reserved_->bytes.Split(bytes), reserved_->owner};
  if (reserved_->owners_bytes) charge.owners_bytes = reserved_->owners_bytes->Split(bytes);
  return Add(Buffer::Kind::kResult, std::move(own), std::move(charge));
}

absl::StatusOr<std::string> NewBuffers::Add(Buffer::Kind kind, Tensor memory,
                                            Buffer::Charge charge) {
  if (tenant_ != nullptr) {
    ABSL_ASSIGN_OR_RETURN(charge.owners_count, table_.ReserveCount(*tenant_));
  }
  ABSL_ASSIGN_OR_RETURN(std::string id, table_.Insert(std::make_shared<Buffer>(
                                            kind, std::move(memory), std::move(charge))));
  ids_.push_back(id);
  return id;
}

}  // namespace quantd::engine
