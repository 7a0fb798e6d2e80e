#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace quantd {

// An open regular file. It is never mapped, so one that shrinks gives an error and not a signal.
class File {
 public:
  static absl::StatusOr<std::unique_ptr<File>> OpenForReading(const std::string& path);

  // An empty file in the directory of `path`, under a temporary name. It is removed on destruction
  // unless it has been published. It is no more readable than a file that it is to replace.
  static absl::StatusOr<std::unique_ptr<File>> CreateBeside(const std::string& path);

  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  // Gives up the descriptor of a file that is being read. Each read then opens it for itself, and
  // fails if it has been replaced.
  void CloseBetweenReads();

  // Fills all of `bytes`. Thread-safe.
  absl::Status ReadAt(int64_t offset, std::span<std::byte> bytes) const;
  absl::Status Append(std::span<const std::byte> bytes);
  // Leaves size() as it is. Thread-safe.
  absl::Status WriteAt(int64_t offset, std::span<const std::byte> bytes) const;
  // Sends a written range on its way to the disk, so that Publish has less to wait for.
  void StartWriteback(int64_t offset, int64_t size) const;

  // Removes the temporary name now, so that not even a killed process leaves the file behind.
  void Unlink();
  // Moves the file to path(), atomically.
  absl::Status Publish(bool durable = true);

 private:
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

  int descriptor_;
  std::string path_;
  std::string temporary_path_;
  int64_t size_ = 0;
  std::array<int64_t, 3> version_ = {};  // The inode and the time of the last write.
};

}  // namespace quantd
