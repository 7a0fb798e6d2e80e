#include "client/checkpoint/destination.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <span>
#include <system_error>
#include <vector>

#include "formats/safetensors/file.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

namespace fs = std::filesystem;

// Absolute, and without links or a final slash.
fs::path Resolved(const fs::path& path) {
  std::error_code error;
  fs::path result = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) result = fs::absolute(path, error).lexically_normal();
  return result.has_filename() ? result : result.parent_path();
}

bool Holds(const fs::path& folder, const fs::path& path) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

// Replacing a folder deletes all below it, so a slip must not cost someone a tree of other things.
bool MayBeReplaced(const fs::path& folder) {
  std::error_code error;
  bool has_folders = false;
  for (fs::directory_iterator i(folder, error); !error && i != end(i); i.increment(error)) {
    if (i->path().filename().string().starts_with("model") &&
        i->path().extension() == ".safetensors") {
      return true;
    }
    has_folders |= i->is_directory(error);
  }
  return !has_folders;
}

absl::Status CheckFolder(const std::string& target, const std::string& source) {
  std::error_code error;
  const fs::path path = Resolved(target);
  if (!fs::is_directory(path, error)) {
    return InvalidArgument(Quoted(target), " is no folder, but the input is one; name a folder");
  }
  if (Holds(path, Resolved(source)) || Holds(path, Resolved("."))) {
    return InvalidArgument(Quoted(target), " holds the input or the working directory; ",
                           "name another folder, such as one inside it");
  }
  struct stat own{};
  struct stat parent{};
  if (stat(path.c_str(), &own) == 0 && stat(path.parent_path().c_str(), &parent) == 0 &&
      own.st_dev != parent.st_dev) {
    return InvalidArgument(Quoted(target), " is a mount point, which cannot be replaced whole; ",
                           "name a folder inside it");
  }
  if (MayBeReplaced(path)) return absl::OkStatus();
  return InvalidArgument(Quoted(target), " exists, and holds other folders and no model, so not ",
                         "even --force replaces it; name another folder, or remove it");
}

absl::Status SystemError(std::string_view action, const std::string& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", Quoted(path)));
}

void SyncFolder(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);  // Some file systems cannot.
  close(descriptor);
}

}  // namespace

absl::Status CheckTarget(const std::string& target, const std::string& source, bool is_folder,
                         bool force) {
  if (target.empty()) return InvalidArgument("the output's name is empty; give one");
  std::error_code error;
  if (!fs::exists(fs::symlink_status(Resolved(target), error))) return absl::OkStatus();
  if (fs::equivalent(target, source, error)) {
    return InvalidArgument(Quoted(target), " is the input itself; write to another ",
                           is_folder ? "folder" : "file");
  }
  if (is_folder) {
    ABSL_RETURN_IF_ERROR(CheckFolder(target, source));
    if (fs::is_empty(target, error)) return absl::OkStatus();
  } else if (fs::exists(target, error) && !fs::is_regular_file(target, error)) {
    return InvalidArgument(Quoted(target), " is no regular file; name a .safetensors file");
  }
  if (force) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat(Quoted(target), " exists; add --force to replace it"));
}

absl::StatusOr<std::unique_ptr<Destination>> Destination::Create(const std::string& target,
                                                                 const std::string& source,
                                                                 const Options& options) {
  ABSL_RETURN_IF_ERROR(CheckTarget(target, source, options.is_folder, options.force));
  std::unique_ptr<Destination> self(new Destination);
  self->target_ = target;
  self->source_ = source;
  self->options_ = options;
  // A link to a file is itself replaced: in the Hugging Face cache, other models share its blob.
  self->path_ = options.is_folder
                    ? Resolved(target)
                    : Resolved(fs::absolute(target).parent_path()) / fs::path(target).filename();
  if (!self->path_.has_filename()) {
    return InvalidArgument(Quoted(target), " names a folder, but the input is a file; name a file");
  }
  constexpr size_t kMaxNameBytes = 200;
  const std::string name = self->path_.filename().string().substr(0, kMaxNameBytes);
  const fs::path& stage = self->stage_ = self->path_.parent_path() / ("." + name + ".quantd-draft");

  std::error_code error;
  fs::create_directories(stage.parent_path(), error);
  if (mkdir(stage.c_str(), 0700) != 0 && errno != EEXIST) return SystemError("create", target);
  const int descriptor = open(stage.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) return SystemError("open", stage);
  // Where a file system has no locks, a second writer goes unnoticed.
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor);
    return absl::AbortedError(absl::StrCat("another quantctl is writing ", Quoted(target),
                                           "; wait for it, or name another output"));
  }
  self->lock_ = descriptor;
  for (fs::directory_iterator i(stage, error); !error && i != end(i); i.increment(error)) {
    fs::remove_all(i->path(), error);
  }
  if (options.is_folder && mkdir(self->draft().c_str(), 0777) != 0) {
    return SystemError("create", self->draft());
  }
  return self;
}

Destination::~Destination() {
  if (lock_ < 0) return;
  std::error_code error;
  fs::remove_all(stage_, error);
  close(lock_);
}

absl::Status Destination::Write(const std::string& name, std::string_view text) const {
  ABSL_ASSIGN_OR_RETURN(const auto file, File::CreateBeside(draft() / name));
  ABSL_RETURN_IF_ERROR(file->Append(std::as_bytes(std::span(text))));
  return file->Publish(options_.durable);
}

absl::Status Destination::Copy(const std::string& name, const std::string& from) const {
  constexpr int64_t kChunkBytes = 1 << 20;
  std::error_code error;
  fs::create_directories((draft() / name).parent_path(), error);
  ABSL_ASSIGN_OR_RETURN(const auto source, File::OpenForReading(from));
  ABSL_ASSIGN_OR_RETURN(const auto file, File::CreateBeside(draft() / name));
  std::vector<std::byte> chunk;
  while (file->size() < source->size()) {
    chunk.resize(std::min(kChunkBytes, source->size() - file->size()));
    ABSL_RETURN_IF_ERROR(source->ReadAt(file->size(), chunk));
    ABSL_RETURN_IF_ERROR(file->Append(chunk));
  }
  return file->Publish(options_.durable);
}

absl::Status Destination::Publish() {
  // Something may have appeared there in the meantime.
  ABSL_RETURN_IF_ERROR(CheckTarget(target_, source_, options_.is_folder, options_.force));
  const fs::path from = draft();
  if (std::rename(from.c_str(), path_.c_str()) != 0) {
    if (!options_.force || (errno != ENOTEMPTY && errno != EEXIST)) {
      return SystemError("create", target_);
    }
    if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, path_.c_str(), RENAME_EXCHANGE) != 0) {
      // NFS cannot exchange, so there the path is absent for a moment.
      const fs::path old = stage_ / (from.filename() == "old" ? "older" : "old");
      if (std::rename(path_.c_str(), old.c_str()) != 0) return SystemError("replace", target_);
      if (std::rename(from.c_str(), path_.c_str()) != 0) {
        absl::Status status = SystemError("replace", target_);
        std::rename(old.c_str(), path_.c_str());
        return status;
      }
    }
  }
  if (options_.durable) SyncFolder(path_.parent_path());
  return absl::OkStatus();
}

}  // namespace quantd::checkpoint
