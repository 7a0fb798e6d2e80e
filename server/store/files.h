// The steps that the store takes in a file system. Each is atomic, on NFS too.

#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace quantd::store {

// Gives `visit` each name in a directory. One that is absent has none.
absl::Status VisitDirectory(const std::string& path,
                            absl::FunctionRef<void(std::string_view name)> visit);
// The same names, sorted.
absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path);

absl::StatusOr<bool> Exists(const std::string& path);
// False if `path` is absent, or was modified within `age`.
bool IsOlderThan(const std::string& path, std::chrono::seconds age);

// One that is there already is no error.
absl::Status MakeDirectory(const std::string& path);
// Creates an empty file, and its directory if that is absent or vanishes meanwhile.
absl::Status AddMarker(const std::string& directory, const std::string& name);
// Removes such a file, and its directory if that is then empty. What stays is left to the sweep.
void RemoveMarker(const std::string& directory, const std::string& name);
// NotFound if it was absent.
absl::Status RemoveFile(const std::string& path);

// False if `from` is absent. So of several rivals who move it to different places, one gets true.
absl::StatusOr<bool> MoveFile(const std::string& from, const std::string& to);
// Moves a directory to `to`, unless one with entries is there. Of several rivals, one gets true.
absl::StatusOr<bool> MoveUnlessTaken(const std::string& from, const std::string& to);

// A directory that is opened before a change, so that a lack of descriptors fails the change and
// not the sync after it. One that is absent has nothing to sync.
class Directory {
 public:
  static absl::StatusOr<Directory> Open(const std::string& path);
  Directory(Directory&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~Directory();

  // Makes its entries durable.
  absl::Status Sync() const;

 private:
  Directory(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::string path_;
  int descriptor_;
};

absl::Status SyncDirectory(const std::string& path);

// Whether the process or the system had no file descriptor left.
bool IsOutOfDescriptors(const absl::Status& status);

}  // namespace quantd::store
