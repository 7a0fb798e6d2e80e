#include "client/checkpoint/target.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <system_error>

#include "client/checkpoint/folder.h"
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

// The same, but the last part may be a link.
fs::path ResolvedParent(const fs::path& path) {
  std::error_code error;
  return Resolved(fs::absolute(path, error).parent_path()) / path.filename();
}

bool Holds(const fs::path& folder, const fs::path& path) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

// Whether `file`, or any link on the way from it to its bytes, is `place` or lies in it.
bool LeadsInto(fs::path file, const fs::path& place) {
  constexpr int kMaxLinks = 40;  // As in Linux.
  std::error_code error;
  for (int links = 0; links <= kMaxLinks && !error; ++links) {
    file = ResolvedParent(file);
    if (Holds(place, file)) return true;
    file = file.parent_path() / fs::read_symlink(file, error);
  }
  return false;
}

bool HaveSameBytes(const fs::path& a, const fs::path& b) {
  std::error_code error;
  if (fs::file_size(a, error) != fs::file_size(b, error) || error) return false;
  std::ifstream first(a, std::ios::binary);
  std::ifstream second(b, std::ios::binary);
  using Bytes = std::istreambuf_iterator<char>;
  return first && second && std::equal(Bytes(first), Bytes(), Bytes(second), Bytes());
}

struct Occupants {
  std::vector<std::string> own;
  std::vector<std::string> others;
};

// A checkpoint's own files are its weights and settings, and what the source has a copy of.
absl::Status SortOccupants(const Target& target, const fs::path& below, Occupants& found) {
  const fs::path folder = target.Place() / below;
  ABSL_ASSIGN_OR_RETURN(const auto names, NamesIn(folder, /*with_hidden=*/true));
  const auto is_shard = [&](const std::string& name) {
    return IsShardName(name, "model") || IsShardName(name, target.stem);
  };
  const bool has_model = below.empty() && std::ranges::any_of(names, is_shard);
  for (const std::string& name : names) {
    std::error_code error;
    const fs::path original = target.source / below / name;
    const std::string relative = below / name;
    if (!fs::is_directory(fs::symlink_status(folder / name, error))) {
      const bool is_own = has_model && (is_shard(name) || IsSettingsName(name) ||
                                        std::ranges::count(target.extras, name) > 0);
      (is_own || HaveSameBytes(folder / name, original) ? found.own : found.others)
          .push_back(relative);
    } else if (!name.starts_with('.') && fs::is_directory(original, error)) {
      ABSL_RETURN_IF_ERROR(SortOccupants(target, relative, found));
    } else {
      found.others.push_back(relative + "/");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckKind(const Target& target) {
  std::error_code error;
  const fs::path place = target.Place();
  const std::string name = Quoted(target.path);
  if (!target.is_folder) {
    if (!fs::exists(place, error) || fs::is_regular_file(place, error)) return absl::OkStatus();
    return InvalidArgument(name, " is no regular file; name a .safetensors file");
  }
  if (!fs::is_directory(place, error)) {
    return InvalidArgument(name, " is no folder, but the input is one; name a folder");
  }
  if (Holds(place, Resolved(target.source)) || Holds(place, Resolved("."))) {
    return InvalidArgument(name, " holds the input or the working directory; ",
                           "name another folder, such as one inside it");
  }
  struct stat own{};
  struct stat parent{};
  if (stat(place.c_str(), &own) == 0 && stat(place.parent_path().c_str(), &parent) == 0 &&
      own.st_dev != parent.st_dev) {
    return InvalidArgument(name, " is a mount point, which cannot be replaced whole; ",
                           "name a folder inside it");
  }
  return absl::OkStatus();
}

}  // namespace

fs::path Target::Place() const { return is_folder ? Resolved(path) : ResolvedParent(path); }

absl::StatusOr<std::vector<std::string>> CheckTarget(const Target& target) {
  if (target.path.empty()) return InvalidArgument("the output's name is empty; give one");
  const std::string name = Quoted(target.path);
  const char* kind = target.is_folder ? "folder" : "file";
  const fs::path place = target.Place();
  if (!place.has_filename() && !target.is_folder) {
    return InvalidArgument(name, " names a folder, but the input is a file; name a file");
  }
  Occupants found;
  if (!IsListed(place)) return found.own;
  std::error_code error;
  if (fs::equivalent(target.path, target.source, error)) {
    return InvalidArgument(name, " is the input itself; write to another ", kind);
  }
  ABSL_RETURN_IF_ERROR(CheckKind(target));
  for (const std::string& input : target.inputs) {
    if (!LeadsInto(input, place)) continue;
    return InvalidArgument("replacing ", name, " would destroy the input ", Quoted(input),
                           ", which lies there or links there; write to another ", kind);
  }
  if (target.is_folder) {
    ABSL_RETURN_IF_ERROR(SortOccupants(target, "", found));
  } else {
    found.own.push_back(place.filename());
  }
  if (!found.others.empty()) {
    return InvalidArgument(name, " holds ", NamesText(found.others),
                           ", and not even --force erases what is no part of a checkpoint; move ",
                           "that away, or name another folder");
  }
  if (target.force || found.own.empty()) return found.own;
  return absl::AlreadyExistsError(absl::StrCat(name, " exists; add --force to replace it"));
}

absl::Status CheckFileTarget(const std::string& path, const std::string& source, bool force) {
  return CheckTarget({.path = path, .force = force, .source = source, .inputs = {source}}).status();
}

}  // namespace quantd::checkpoint
