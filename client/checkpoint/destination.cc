#include "client/checkpoint/destination.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <mutex>
#include <set>
#include <span>
#include <system_error>
#include <vector>

#include "absl/base/no_destructor.h"
#include "client/checkpoint/folder.h"
#include "formats/safetensors/file.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

namespace fs = std::filesystem;

// The drafts of this process.
struct Drafts {
  std::mutex mutex;  // Also held while one is published.
  std::set<fs::path> stages;
};
Drafts& AllDrafts() {
  static absl::NoDestructor<Drafts> drafts;
  return *drafts;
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

// Removes each group or other permission from `path` that any of `models` lacks.
absl::Status LimitLike(const fs::path& path, const std::vector<fs::path>& models) {
  struct stat own{};
  if (stat(path.c_str(), &own) != 0) return SystemError("examine", path);
  mode_t mode = own.st_mode & 07777;
  for (const fs::path& model : models) {
    struct stat other{};
    if (stat(model.c_str(), &other) != 0) continue;
    const mode_t of_others = other.st_mode & S_IRWXO;
    // If the groups differ, our group's members may have only the permissions of others.
    const mode_t of_group = other.st_gid == own.st_gid ? other.st_mode & S_IRWXG : of_others << 3;
    mode &= ~mode_t{S_IRWXG | S_IRWXO} | of_group | of_others;
  }
  // Some file systems have no modes.
  if (mode == (own.st_mode & 07777) || chmod(path.c_str(), mode) == 0 || errno == EPERM ||
      errno == EOPNOTSUPP) {
    return absl::OkStatus();
  }
  return SystemError("set the permissions of", path);
}

}  // namespace

fs::path HiddenBeside(const fs::path& place, std::string_view purpose) {
  constexpr size_t kMaxNameBytes = 200;
  const std::string name = place.filename().string().substr(0, kMaxNameBytes);
  return place.parent_path() / absl::StrCat(".", name, ".quantd-", purpose);
}

absl::StatusOr<UniqueFd> LockHidden(const fs::path& folder, const std::string& target) {
  std::error_code error;
  fs::create_directories(folder.parent_path(), error);
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) return SystemError("create", target);
  UniqueFd lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (lock.get() < 0) return SystemError("open", folder);
  // Where a file system has no locks, a second writer goes unnoticed.
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::AbortedError(absl::StrCat("another quantctl is writing ", Quoted(target),
                                           "; wait for it, or name another output"));
  }
  return lock;
}

absl::StatusOr<std::unique_ptr<Destination>> Destination::Create(const Target& target,
                                                                 bool durable) {
  ABSL_RETURN_IF_ERROR(CheckTarget(target).status());
  std::unique_ptr<Destination> self(new Destination);
  self->target_ = target;
  self->durable_ = durable;
  self->path_ = target.Place();
  const fs::path& stage = self->stage_ = HiddenBeside(self->path_, "draft");
  ABSL_ASSIGN_OR_RETURN(self->lock_, LockHidden(stage, target.path));
  std::error_code error;
  const std::scoped_lock lock(AllDrafts().mutex);
  AllDrafts().stages.insert(stage);
  for (fs::directory_iterator i(stage, error); !error && i != end(i); i.increment(error)) {
    fs::remove_all(i->path(), error);
  }
  if (target.is_folder && mkdir(self->draft().c_str(), 0777) != 0) {
    return SystemError("create", self->draft());
  }
  return self;
}

void Destination::AbandonAll() {
  AllDrafts().mutex.lock();
  for (const fs::path& stage : AllDrafts().stages) {
    // A worker may add a file while the others are being removed.
    constexpr int kTries = 10;
    std::error_code error;
    for (int i = 0; i < kTries && fs::exists(stage, error); ++i) fs::remove_all(stage, error);
  }
}

Destination::~Destination() {
  if (lock_.get() < 0) return;
  const std::scoped_lock lock(AllDrafts().mutex);
  AllDrafts().stages.erase(stage_);
  std::error_code error;
  fs::remove_all(stage_, error);
}

absl::Status Destination::Write(const std::string& name, std::string_view text) const {
  ABSL_ASSIGN_OR_RETURN(const auto file, File::CreateBeside(draft() / name));
  ABSL_RETURN_IF_ERROR(file->Append(std::as_bytes(std::span(text))));
  return file->Publish(durable_);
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
  return file->Publish(durable_);
}

absl::Status Destination::LimitAccess() const {
  // A shard or config may hold data of any source shard and replace any old one, so all their modes
  // count.
  std::vector<fs::path> shards(target_.shards.begin(), target_.shards.end());
  if (!target_.is_folder) return LimitLike(draft(), {shards.front(), path_});
  for (const std::string& name : NamesIn(path_).value_or(std::vector<std::string>{})) {
    if (name.ends_with(".safetensors")) shards.push_back(path_ / name);
  }
  fs::path first_shard;
  std::error_code error;
  for (fs::recursive_directory_iterator i(draft(), error); !error && i != end(i);
       i.increment(error)) {
    const fs::path name = i->path().lexically_relative(draft());
    const bool is_shard = i.depth() == 0 && name.extension() == ".safetensors";
    const fs::path original = target_.source / name;
    if (is_shard && first_shard.empty()) {
      ABSL_RETURN_IF_ERROR(LimitLike(first_shard = *i, shards));
    }
    std::vector<fs::path> models = {original, path_ / name};
    if (is_shard) {
      models.push_back(first_shard);
    } else if (!IsListed(original)) {
      models.insert(models.end(), {shards.front(), fs::path(target_.source) / "config.json"});
    }
    ABSL_RETURN_IF_ERROR(LimitLike(*i, models));
  }
  if (error) return absl::ErrnoToStatus(error.value(), "cannot list " + Quoted(draft().string()));
  return LimitLike(draft(), {target_.source, path_});
}

absl::Status Destination::Publish() {
  ABSL_RETURN_IF_ERROR(LimitAccess());
  const std::scoped_lock lock(AllDrafts().mutex);
  // Something may have appeared there in the meantime.
  ABSL_RETURN_IF_ERROR(CheckTarget(target_).status());
  const fs::path from = draft();
  if (std::rename(from.c_str(), path_.c_str()) != 0) {
    if (errno != ENOTEMPTY && errno != EEXIST) return SystemError("create", target_.path);
    if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, path_.c_str(), RENAME_EXCHANGE) != 0) {
      // NFS cannot exchange, so there the path is absent for a moment.
      const fs::path old = stage_ / (from.filename() == "old" ? "older" : "old");
      if (std::rename(path_.c_str(), old.c_str()) != 0) return SystemError("replace", target_.path);
      if (std::rename(from.c_str(), path_.c_str()) != 0) {
        absl::Status status = SystemError("replace", target_.path);
        std::rename(old.c_str(), path_.c_str());
        return status;
      }
    }
  }
  if (durable_) SyncFolder(path_.parent_path());
  return absl::OkStatus();
}

}  // namespace quantd::checkpoint
