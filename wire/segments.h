// Segments: memory that the daemon and one caller on its machine both map.
//
// A connection to the --local-socket has a pool of them, which packets.h says how to open and fill.
// Each is a memfd that the daemon made and sealed against resizing. It has a number in its pool,
// and requests name it as the buffer "POOL.NUMBER". The daemon lets go of them all when the
// connection ends, or when the pool has been idle for the lease of buffers. What the caller has
// mapped stays valid.
//
// A call may make an offer of room for its results, with a space between the words:
//
//   POOL                  always first
//   NUMBER                a segment, all of which may be overwritten
//   NUMBER:OFFSET:SIZE    the place for a result of exactly that size
//
// Where that room does not do, the daemon adds a segment to the pool, which the caller then
// fetches. Where it cannot, the results are delivered as if there had been no offer.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/tensor.h"
#include "formats/unique_fd.h"

namespace quantd::wire {

// A smaller tensor travels as quickly inside its message.
inline constexpr int64_t kLeastSegmentTensorBytes = 16 << 10;
// A client copies a smaller result out, which is quick, and does not keep a whole segment.
inline constexpr int64_t kLeastViewBytes = 256 << 10;
// A tensor keeps its segment from other calls, so it does not get one of many times its size.
inline constexpr int64_t kMostOversize = 4;
// Of each tensor that either end puts in a segment.
inline constexpr int64_t kSegmentAlignment = 256;

struct SegmentId {
  // Nothing for the id of an ordinary buffer. The result points into `text`.
  static std::optional<SegmentId> Parse(std::string_view text);
  std::string Text() const;

  std::string_view pool;
  uint64_t number = 0;
};

struct Offer {
  struct Place {
    uint64_t number = 0;
    uint64_t offset = 0;
    uint64_t size = 0;
  };

  // The result points into `text`.
  static absl::StatusOr<Offer> Parse(std::string_view text);

  std::string_view pool;
  std::vector<uint64_t> segments;
  std::vector<Place> places;
};

// A memfd that nobody can resize.
absl::StatusOr<UniqueFd> MakeSealedMemory(size_t size);

// All of a memfd, readable and writable, with its pages present.
class SharedMemory {
 public:
  static absl::StatusOr<SharedMemory> Map(const UniqueFd& file);

  SharedMemory() = default;
  SharedMemory(SharedMemory&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  SharedMemory& operator=(SharedMemory&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }
  int64_t size() const { return std::ssize(bytes_); }
  // A tensor from byte `offset`, which `owner` keeps mapped. Failures start with "offset".
  absl::StatusOr<Tensor> View(uint64_t offset, DType dtype, const Shape& shape,
                              std::shared_ptr<const void> owner) const;
  // Where `part` starts, if it lies within.
  std::optional<int64_t> OffsetOf(std::span<const std::byte> part) const;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace quantd::wire
