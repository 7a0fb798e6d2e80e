#include "wire/segments.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "formats/status.h"

namespace quantd::wire {
namespace {

constexpr size_t kMaxOfferBytes = 4096;

absl::Status NoSharedMemory(std::string_view verb) {
  const std::string cause = std::generic_category().message(errno);
  return absl::ResourceExhaustedError(absl::StrCat("cannot ", verb, " shared memory: ", cause));
}

bool AddToOffer(std::string_view word, Offer& offer) {
  if (word.find(':') == std::string_view::npos) {
    return absl::SimpleAtoi(word, &offer.segments.emplace_back());
  }
  const std::array<std::string_view, 3> parts = absl::StrSplit(word, absl::MaxSplits(':', 2));
  Offer::Place& place = offer.places.emplace_back();
  return absl::SimpleAtoi(parts[0], &place.number) && absl::SimpleAtoi(parts[1], &place.offset) &&
         absl::SimpleAtoi(parts[2], &place.size);
}

}  // namespace

std::optional<SegmentId> SegmentId::Parse(std::string_view text) {
  const size_t dot = text.find('.');
  SegmentId id{text.substr(0, dot)};
  if (dot == std::string_view::npos || !absl::SimpleAtoi(text.substr(dot + 1), &id.number)) {
    return std::nullopt;
  }
  return id;
}

std::string SegmentId::Text() const { return absl::StrCat(pool, ".", number); }

absl::StatusOr<Offer> Offer::Parse(std::string_view text) {
  if (text.size() > kMaxOfferBytes) {
    return InvalidArgument("segments has ", text.size(), " bytes; use at most ", kMaxOfferBytes);
  }
  Offer offer;
  for (const std::string_view word : absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    if (offer.pool.empty()) {
      offer.pool = word;
    } else if (!AddToOffer(word, offer)) {
      return InvalidArgument("segments has the word ", Quoted(word),
                             "; after the pool, use NUMBER or NUMBER:OFFSET:SIZE");
    }
  }
  return offer;
}

absl::StatusOr<UniqueFd> MakeSealedMemory(size_t size) {
  UniqueFd memory(memfd_create("quantd-local", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (memory.get() >= 0 && ftruncate(memory.get(), static_cast<off_t>(size)) == 0 &&
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
    return memory;
  }
  return NoSharedMemory("make");
}

absl::StatusOr<SharedMemory> SharedMemory::Map(const UniqueFd& file) {
  struct stat status{};
  void* start = fstat(file.get(), &status) == 0
                    ? mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_POPULATE, file.get(), 0)
                    : MAP_FAILED;
  if (start == MAP_FAILED) return NoSharedMemory("map");
  SharedMemory memory;
  memory.bytes_ = {static_cast<std::byte*>(start), static_cast<size_t>(status.st_size)};
  return memory;
}

SharedMemory::~SharedMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

absl::StatusOr<Tensor> SharedMemory::View(uint64_t offset, DType dtype, const Shape& shape,
                                          std::shared_ptr<const void> owner) const {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ByteSize(dtype, shape));
  if (offset > bytes_.size() || std::cmp_greater(size, bytes_.size() - offset)) {
    return InvalidArgument("offset is ", offset, ", and ", size,
                           " bytes from there pass the end of the segment; stay within its ",
                           bytes_.size(), " bytes");
  }
  return Tensor::Wrap(dtype, shape, bytes_.subspan(offset, size), std::move(owner));
}

std::optional<int64_t> SharedMemory::OffsetOf(std::span<const std::byte> part) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(bytes_.data());
  if (offset >= bytes_.size() || part.size() > bytes_.size() - offset) return std::nullopt;
  return static_cast<int64_t>(offset);
}

}  // namespace quantd::wire
