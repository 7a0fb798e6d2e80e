#include "server/store/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "formats/status.h"

namespace quantd::store {
namespace {

absl::Status Failure(std::string_view action, const std::string& path, int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", Quoted(path)));
}

// NFS returns ESTALE for a file that another machine has removed.
bool MeansAbsent(int error) { return error == ENOENT || error == ESTALE; }

}  // namespace

absl::Status VisitDirectory(const std::string& path,
                            absl::FunctionRef<void(std::string_view name)> visit) {
  DIR* directory = opendir(path.c_str());
  if (directory == nullptr) return MeansAbsent(errno) ? absl::OkStatus() : Failure("list", path);
  const absl::Cleanup closer = [directory] { closedir(directory); };
  while (true) {
    errno = 0;
    const dirent* entry = readdir(directory);
    if (entry == nullptr) break;
    if (const std::string_view name = entry->d_name; name != "." && name != "..") visit(name);
  }
  return errno == 0 || MeansAbsent(errno) ? absl::OkStatus() : Failure("list", path);
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path) {
  std::vector<std::string> names;
  ABSL_RETURN_IF_ERROR(
      VisitDirectory(path, [&](std::string_view name) { names.emplace_back(name); }));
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

absl::StatusOr<bool> MoveFile(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return true;
  if (!MeansAbsent(errno)) return Failure("move", from);
  return false;
}

absl::StatusOr<bool> MoveUnlessTaken(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return true;
  if (errno == ENOTEMPTY || errno == EEXIST) return false;
  return Failure("create", to);
}

absl::StatusOr<Directory> Directory::Open(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0 && !MeansAbsent(errno)) return Failure("open", path);
  return Directory(path, descriptor);
}

Directory::~Directory() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status Directory::Sync() const {
  // EINVAL comes from file systems that have nothing to sync.
  const bool synced =
      descriptor_ < 0 || fsync(descriptor_) == 0 || errno == EINVAL || MeansAbsent(errno);
  return synced ? absl::OkStatus() : Failure("sync", path_);
}

absl::Status SyncDirectory(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const Directory directory, Directory::Open(path));
  return directory.Sync();
}

// A status keeps its errno only as text.
bool IsOutOfDescriptors(const absl::Status& status) {
  return std::ranges::any_of(std::array{EMFILE, ENFILE}, [&](int error) {
    return status.message().ends_with(std::generic_category().message(error));
  });
}

}  // namespace quantd::store
