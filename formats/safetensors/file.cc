#include "formats/safetensors/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <utility>

#include "formats/status.h"

namespace quantd {
namespace {

absl::Status SystemError(std::string_view action, const std::string& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", Quoted(path)));
}

// With its final slash.
std::string DirectoryOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "./" : path.substr(0, slash + 1);
}

}  // namespace

absl::StatusOr<std::unique_ptr<File>> File::OpenForReading(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return SystemError("open", path);
  std::unique_ptr<File> file(new File(descriptor, path));
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return SystemError("examine", path);
  if (!S_ISREG(status.st_mode)) {
    return InvalidArgument(Quoted(path), " is ",
                           S_ISDIR(status.st_mode) ? "a directory" : "a pipe or a device",
                           "; name a regular file");
  }
  file->size_ = status.st_size;
  file->version_ = {static_cast<int64_t>(status.st_ino), status.st_mtim.tv_sec,
                    status.st_mtim.tv_nsec};
  return file;
}

absl::StatusOr<std::unique_ptr<File>> File::CreateBeside(const std::string& path) {
  // The rename would fail on a directory only after all the work, and would replace a device.
  struct stat status{};
  const bool exists = stat(path.c_str(), &status) == 0;
  if (path.empty() || (exists && !S_ISREG(status.st_mode))) {
    return InvalidArgument(Quoted(path), " is not a regular file; name a file to write");
  }
  std::random_device random;
  std::string temporary =
      absl::StrCat(DirectoryOf(path), ".quantd-", absl::Hex(random()), absl::Hex(random()), ".tmp");
  const mode_t mode = exists ? 0600 | (status.st_mode & 0666) : 0666;
  const int descriptor = open(temporary.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor < 0) return SystemError("create", path);
  std::unique_ptr<File> file(new File(descriptor, path));
  file->temporary_path_ = std::move(temporary);
  return file;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
  Unlink();
}

void File::CloseBetweenReads() { close(std::exchange(descriptor_, -1)); }

absl::Status File::ReadAt(int64_t offset, std::span<std::byte> bytes) const {
  if (descriptor_ < 0) {
    ABSL_ASSIGN_OR_RETURN(const auto file, OpenForReading(path_));
    if (file->version_ == version_ && file->size_ == size_) return file->ReadAt(offset, bytes);
    return absl::DataLossError(
        absl::StrCat(Quoted(path_), " changed while it was being read; run this again"));
  }
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError("read", path_);
    if (count == 0) {
      return absl::DataLossError(absl::StrCat(Quoted(path_), " was truncated while it was open"));
    }
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status File::Append(std::span<const std::byte> bytes) {
  ABSL_RETURN_IF_ERROR(WriteAt(size_, bytes));
  size_ += std::ssize(bytes);
  return absl::OkStatus();
}

absl::Status File::WriteAt(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError("write", path_);
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

void File::StartWriteback(int64_t offset, int64_t size) const {
  sync_file_range(descriptor_, offset, size, SYNC_FILE_RANGE_WRITE);  // fsync reports any failure.
}

void File::Unlink() {
  if (!temporary_path_.empty()) unlink(temporary_path_.c_str());
  temporary_path_.clear();
}

absl::Status File::Publish(bool durable) {
  if (durable && fsync(descriptor_) != 0) return SystemError("write", path_);
  if (std::rename(temporary_path_.c_str(), path_.c_str()) != 0) return SystemError("create", path_);
  temporary_path_.clear();
  if (!durable) return absl::OkStatus();
  // Some directories cannot be opened or synced at all. The file is whole even there.
  const int descriptor = open(DirectoryOf(path_).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return absl::OkStatus();
  const File directory(descriptor, path_);
  if (fsync(descriptor) != 0 && errno != EINVAL) return SystemError("sync the directory of", path_);
  return absl::OkStatus();
}

}  // namespace quantd
