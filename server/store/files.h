// The steps that the store takes in a file system. Each is atomic, on NFS too.

#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::store {

// The names in a directory, sorted. One that is absent has none.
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

// Moves a directory to `to`, unless one with entries is there. Of several rivals, one gets true.
absl::StatusOr<bool> MoveUnlessTaken(const std::string& from, const std::string& to);

// Makes the directory's entries durable.
absl::Status SyncDirectory(const std::string& path);

}  // namespace quantd::store
