#include "server/store/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "formats/status.h"

namespace quantd::store {
namespace {

absl::Status Failure(std::string_view action, const std::string& path, int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", Quoted(path)));
}

// NFS says ESTALE of what another machine has removed.
bool MeansAbsent(int error) { return error == ENOENT || error == ESTALE; }

}  // namespace

absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && !MeansAbsent(error.value())) return Failure("list", path, error.value());
  std::ranges::sort(names);
  return names;
}

// NFS asks its server on open, but may answer stat from a cache.
absl::StatusOr<bool> Exists(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0 && !MeansAbsent(errno)) return Failure("open", path);
  if (descriptor >= 0) close(descriptor);
  return descriptor >= 0;
}

bool IsOlderThan(const std::string& path, std::chrono::seconds age) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) return false;
  return std::chrono::system_clock::from_time_t(status.st_mtime) + age <=
         std::chrono::system_clock::now();
}

absl::Status MakeDirectory(const std::string& path) {
  if (mkdir(path.c_str(), 0777) == 0 || errno == EEXIST) return absl::OkStatus();
  return Failure("create", path);
}

absl::Status AddMarker(const std::string& directory, const std::string& name) {
  constexpr int kTries = 100;
  const std::string path = absl::StrCat(directory, "/", name);
  for (int tries = 1;; ++tries) {
    const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor >= 0) return close(descriptor) == 0 ? absl::OkStatus() : Failure("write", path);
    if (!MeansAbsent(errno) || tries == kTries) return Failure("create", path);
    ABSL_RETURN_IF_ERROR(MakeDirectory(directory));
  }
}

void RemoveMarker(const std::string& directory, const std::string& name) {
  unlink(absl::StrCat(directory, "/", name).c_str());
  rmdir(directory.c_str());
}

absl::Status RemoveFile(const std::string& path) {
  if (unlink(path.c_str()) == 0) return absl::OkStatus();
  return Failure("remove", path, MeansAbsent(errno) ? ENOENT : errno);
}

absl::StatusOr<bool> MoveUnlessTaken(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return true;
  if (errno == ENOTEMPTY || errno == EEXIST) return false;
  return Failure("create", to);
}

absl::Status SyncDirectory(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return MeansAbsent(errno) ? absl::OkStatus() : Failure("open", path);
  // EINVAL comes from file systems that have nothing to sync.
  const bool synced = fsync(descriptor) == 0 || errno == EINVAL || MeansAbsent(errno);
  absl::Status status = synced ? absl::OkStatus() : Failure("sync", path);
  close(descriptor);
  return status;
}

}  // namespace quantd::store
