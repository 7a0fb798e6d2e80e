#include "server/engine/buffer.h"

#include <algorithm>
#include <utility>

#include "formats/status.h"

namespace quantd::engine {
namespace {

// Enough for chunks of 32 KiB in any order, and under a thousandth of the size of a large buffer.
size_t MaxWrittenRanges(uint64_t buffer_bytes) { return 256 + (buffer_bytes >> 16); }

}  // namespace

// An entry of uses_. It is made with the buffer's mutex held, and destroyed without.
class Buffer::Hold {
 public:
  Hold(std::shared_ptr<Buffer> buffer, Use use)
      : buffer_(std::move(buffer)), use_(buffer_->uses_.insert(buffer_->uses_.end(), use)) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  ~Hold() {
    const std::scoped_lock lock(buffer_->mutex_);
    buffer_->uses_.erase(use_);
    buffer_->last_use_ = Clock::now();
    buffer_->use_ended_.notify_all();
  }

 private:
  const std::shared_ptr<Buffer> buffer_;
  const std::list<Use>::iterator use_;
};

Buffer::Buffer(Kind kind, Tensor memory, Charge charge)
    : kind_(kind), charge_(std::move(charge)), memory_(std::move(memory)) {
  if (kind_ == Kind::kResult) written_.Add({0, size()});
}

absl::StatusOr<Range> Buffer::Claim(uint64_t offset, uint64_t size,
                                    std::unique_lock<std::mutex>& lock) {
  last_use_ = Clock::now();
  if (offset > this->size() || size > this->size() - offset) {
    return InvalidArgument("offset is ", offset, ", and ", size,
                           " bytes from there pass the end of the buffer; stay within its ",
                           this->size(), " bytes");
  }
  const Range range{offset, offset + size};
  use_ended_.wait(lock, [&] {
    return std::ranges::none_of(
        uses_, [&](const Use& use) { return use.writes && use.range.Overlaps(range); });
  });
  return range;
}

absl::Status Buffer::Write(uint64_t offset, std::span<const std::byte> bytes) {
  return Write(offset, bytes.size(),
               [bytes](std::span<std::byte> range) { std::ranges::copy(bytes, range.begin()); });
}

absl::Status Buffer::Write(uint64_t offset, uint64_t size_bytes,
                           absl::FunctionRef<void(std::span<std::byte>)> fill) {
  if (kind_ == Kind::kResult) {
    return absl::FailedPreconditionError(
        "id names a buffer from a reply, which is read-only; write to one from CreateBuffer");
  }
  std::unique_lock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const Range range, Claim(offset, size_bytes, lock));
  if (std::ranges::any_of(uses_, [&](const Use& use) { return use.range.Overlaps(range); })) {
    return absl::FailedPreconditionError(
        absl::StrCat("offset is ", offset, ", and a running call uses some of the ", size_bytes,
                     " bytes from there; wait for its reply, or write elsewhere"));
  }
  if (written_.range_count() >= MaxWrittenRanges(size()) && !written_.Touches(range)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("offset is ", offset, ", apart from the buffer's ", written_.range_count(),
                     " written ranges, which is the most that it can have; fill the gaps first"));
  }
  // Readers of the range wait for the hold to end, so they never see it half copied.
  written_.Add(range);
  const Hold hold(shared_from_this(), {range, /*writes=*/true});
  lock.unlock();
  fill({memory_.mutable_data<std::byte>() + offset, size_bytes});
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Buffer::View(uint64_t offset, DType dtype, const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ByteSize(dtype, shape));
  std::unique_lock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(const Range range, Claim(offset, size, lock));
  if (const uint64_t missing = written_.FirstMissing(offset); missing < range.end) {
    return absl::FailedPreconditionError(
        absl::StrCat("offset is ", offset, ", but of the ", size, " bytes from there, byte ",
                     missing, " was never written; finish WriteBuffer first"));
  }
  auto hold = std::make_shared<const Hold>(shared_from_this(), Use{range, /*writes=*/false});
  lock.unlock();
  return Tensor::Wrap(dtype, shape, memory_.bytes().subspan(offset, size), std::move(hold));
}

bool Buffer::IdleSince(Clock::time_point time) const {
  const std::scoped_lock lock(mutex_);
  return uses_.empty() && last_use_ <= time;
}

}  // namespace quantd::engine
