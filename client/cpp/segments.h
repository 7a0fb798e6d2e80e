// The client's side of the segments that wire/segments.h describes.

#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/placement.h"
#include "wire/packets.h"
#include "wire/segments.h"

namespace quantd::client {

class Connection;

struct Segment {
  uint64_t number = 0;
  wire::SharedMemory memory;
  std::atomic<bool> is_spoiled = false;  // The daemon may still be writing to it.
};

// It goes back to its pool when the last copy ends, and stays mapped until then whatever happens.
using SegmentLease = std::shared_ptr<Segment>;

// The segments of one connection to the local socket. Thread-safe.
class SegmentPool : public std::enable_shared_from_this<SegmentPool> {
 public:
  static absl::StatusOr<std::shared_ptr<SegmentPool>> Open(const Connection& connection);
  // For Open only.
  explicit SegmentPool(UniqueFd socket) : socket_(std::move(socket)) {}

  const std::string& id() const { return id_; }
  // Whether the daemon still has the pool. It is asked if the lease may have run out.
  bool IsAlive(const Connection& connection, std::chrono::duration<double> lease);
  // The daemon has looked the pool up since `time`.
  void NoteUse(wire::Deadline time) { last_use_ = time; }
  // Leases stay valid. With `waits`, it returns when the daemon has their room free.
  void Close(bool waits);
  bool has_segments() const;

  // The smallest idle segment of `size` to `most` bytes, or else a new one. Null if there is none.
  SegmentLease Take(const Connection& connection, int64_t size, int64_t most);
  std::vector<SegmentLease> TakeOneOfEachSize();
  // One that the daemon has added for a result. Null if that fails.
  SegmentLease Fetch(const Connection& connection, uint64_t number);
  // Whether another tensor may keep a segment.
  bool MayHold() const;
  // The number of the segment in which `bytes` lie, and their offset.
  std::optional<std::pair<uint64_t, int64_t>> Locate(std::span<const std::byte> bytes) const;
  // For a segment that some tensor holds: it is not to be used again after that.
  void Spoil(uint64_t number);

 private:
  absl::StatusOr<wire::Packet> Ask(const Connection& connection, std::string_view request);
  absl::StatusOr<SegmentLease> Add(const Connection& connection, std::string_view request);
  SegmentLease Lease(std::unique_ptr<Segment> segment);
  // With mutex_ held.
  std::unique_ptr<Segment> TakeIdle(std::vector<std::unique_ptr<Segment>>& idle);
  void GiveBack(std::unique_ptr<Segment> segment, bool may_be_reused);
  // Those that are idle, the largest first, until at most so many bytes are.
  bool ReleaseIdle(int64_t most_bytes);
  void Release(const Segment& segment);

  const UniqueFd socket_;
  std::string id_;
  std::atomic<bool> is_open_ = true;
  std::atomic<wire::Deadline> last_use_ = wire::Deadline::clock::now();
  std::mutex asking_;  // Held for a request and its answer.

  mutable std::mutex mutex_;                                       // Guards what follows.
  std::map<const std::byte*, Segment*> all_;                       // By address.
  std::map<int64_t, std::vector<std::unique_ptr<Segment>>> idle_;  // By size.
  int64_t all_bytes_ = 0;
  int64_t idle_bytes_ = 0;
  size_t idle_count_ = 0;
};

// Keeps a connection's pool open, if its daemon gives it one. Thread-safe.
class Segments final : public Placement {
 public:
  explicit Segments(const Connection& connection) : connection_(connection) {}

  // That of the daemon's buffers.
  void SetLease(std::chrono::duration<double> lease);
  // Null if there is none.
  std::shared_ptr<SegmentPool> Pool();
  // In a segment of its own.
  std::optional<Tensor> Place(DType dtype, const Shape& shape) override;

 private:
  const Connection& connection_;
  std::mutex mutex_;  // Guards what follows.
  std::shared_ptr<SegmentPool> pool_;
  std::chrono::duration<double> lease_ = std::chrono::minutes(1);
  wire::Deadline next_try_;
};

}  // namespace quantd::client
