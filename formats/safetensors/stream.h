#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/safetensors.h"

namespace quantd {

// Writes a safetensors file in one pass and from many threads, without knowing its tensors in
// advance: room is left for the header, and what the header does not fill is padded with spaces.
// The bytes depend on the order of Reserve, and not on that of the writes. Every tensor is aligned
// for its type. Nothing appears at the path before Commit.
class SafetensorsStream {
 public:
  // The place of one tensor. It must not outlive its stream.
  class Slot {
   public:
    // `offset` counts from the start of the tensor. Thread-safe.
    absl::Status Write(int64_t offset, std::span<const std::byte> bytes) const;

   private:
    friend class SafetensorsStream;

    const File* file_ = nullptr;
    int64_t start_ = 0;
    int64_t size_ = 0;
    bool durable_ = false;
  };

  // The most that a tensor of this name and rank adds to the header.
  static int64_t HeaderBytes(std::string_view name, size_t rank);

  // `header_bytes` is at least the sum of HeaderBytes over the tensors to come.
  static absl::StatusOr<SafetensorsStream> Create(const std::string& path,
                                                  SafetensorsMetadata metadata,
                                                  int64_t header_bytes, bool durable);

  // The offset of `entry` is ignored. InvalidArgument for a name that is taken. Not thread-safe.
  absl::StatusOr<Slot> Reserve(const std::string& name, SafetensorsEntry entry);

  // Every slot must have been filled.
  absl::Status Commit();

 private:
  std::shared_ptr<File> file_;
  SafetensorsMetadata metadata_;
  bool durable_ = false;
  int64_t data_start_ = 0;
  SafetensorsEntries placed_;
  int64_t placed_bytes_ = 0;
  // Tensors whose size would misalign the next wait in a nameless file, and go last.
  std::shared_ptr<File> spool_;
  SafetensorsEntries spooled_;
  int64_t spooled_bytes_ = 0;
};

}  // namespace quantd
