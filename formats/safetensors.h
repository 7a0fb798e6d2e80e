// Reading and writing .safetensors files, one tensor at a time. Every error names the file.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/tensor.h"

namespace quantd {

class File;

using SafetensorsMetadata = std::map<std::string, std::string>;

struct SafetensorsEntry {
  std::string type;  // As the file spells it, such as "BF16" or "F8_E5M2".
  Shape shape;
  int64_t offset = 0;  // Of its first byte in the file.
  int64_t size_bytes = 0;

  // Empty for the types that DType lacks.
  std::optional<DType> dtype() const;
};
using SafetensorsEntries = std::map<std::string, SafetensorsEntry, std::less<>>;

// An open file whose header has been checked. Safe on hostile files, and for use from many threads.
class SafetensorsReader {
 public:
  // A reader that holds no descriptor fails once its file has been replaced or removed.
  enum class Descriptor : uint8_t { kHeld, kOpenedForEachRead };

  // InvalidArgument if the file is not a whole safetensors file; NotFound, PermissionDenied and the
  // like if it cannot be opened.
  static absl::StatusOr<SafetensorsReader> Open(const std::string& path,
                                                Descriptor descriptor = Descriptor::kHeld);

  const SafetensorsMetadata& metadata() const { return metadata_; }
  const SafetensorsEntries& entries() const { return entries_; }

  // NotFound if there is no such tensor; InvalidArgument if DType lacks its type.
  absl::StatusOr<Tensor> Read(std::string_view name) const;
  // The same for as many of its elements as fill `shape`, from element `first`.
  absl::StatusOr<Tensor> ReadPart(std::string_view name, int64_t first, Shape shape) const;
  // Fills `bytes` from a tensor of any type, from its byte `offset`. OutOfRange past its end.
  absl::Status ReadBytes(std::string_view name, int64_t offset, std::span<std::byte> bytes) const;

 private:
  friend class SafetensorsWriter;

  absl::StatusOr<const SafetensorsEntry*> Find(std::string_view name) const;

  std::shared_ptr<const File> file_;
  SafetensorsMetadata metadata_;
  SafetensorsEntries entries_;
};

// Builds a file in memory that does not grow with the tensors: they wait in a nameless file beside
// it. Nothing appears at the path before Commit. The bytes depend on the tensors and metadata
// alone, not on the order in which they were added. Not thread-safe.
class SafetensorsWriter {
 public:
  static absl::StatusOr<SafetensorsWriter> Create(const std::string& path,
                                                  SafetensorsMetadata metadata = {});

  // Both give InvalidArgument for a name that is taken.
  absl::Status Add(const std::string& name, const Tensor& tensor);
  // Passes a tensor of any type through. Its bytes are read during Commit.
  absl::Status Copy(const SafetensorsReader& source, const std::string& name);

  // Makes the whole file appear, in place of any that is there.
  absl::Status Commit(bool durable = true);

 private:
  struct Part {
    SafetensorsEntry entry;
    std::shared_ptr<const File> source;
  };

  absl::Status CheckName(const std::string& name) const;

  std::string path_;
  SafetensorsMetadata metadata_;
  std::shared_ptr<File> spool_;
  std::map<std::string, Part> parts_;
};

}  // namespace quantd
