// What a command may overwrite.

#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::checkpoint {

struct Target {
  std::string path;
  bool is_folder = false;
  bool force = false;
  std::string source;               // Of the same kind.
  std::string stem;                 // Of the shards to write.
  std::vector<std::string> shards;  // The paths of the source's.
  std::vector<std::string> extras;  // The names of other files of tensors to write.
  std::vector<std::string> inputs;  // Every file that is read, shards included.

  // What is replaced. A link to a folder is followed. A link to a file is itself replaced, since in
  // the Hugging Face cache other models share its blob.
  std::filesystem::path Place() const;
};

// Returns the files that would be replaced. Refuses a target that is or holds an input, that is of
// the other kind, that exists unless `force` is set, or that holds anything but a checkpoint's own
// files. An empty folder does not count as existing.
absl::StatusOr<std::vector<std::string>> CheckTarget(const Target& target);
// The same for one file that is made of another.
absl::Status CheckFileTarget(const std::string& path, const std::string& source, bool force);

}  // namespace quantd::checkpoint
