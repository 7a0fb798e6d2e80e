#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/target.h"
#include "formats/unique_fd.h"

namespace quantd::checkpoint {

// The path of a hidden folder beside `place`, such as ".out.quantd-draft".
std::filesystem::path HiddenBeside(const std::filesystem::path& place, std::string_view purpose);
// Makes such a folder, which only its owner can enter. Fails if another process has locked it.
absl::StatusOr<UniqueFd> LockHidden(const std::filesystem::path& folder, const std::string& target);

// A file or folder that is drafted in a hidden folder beside its path, and then appears whole. The
// draft goes with this object; if the process is killed, with the next one for the same path.
// Nothing in it is more readable than what it was made from, or than what it replaces.
class Destination {
 public:
  // Fails as CheckTarget does, or if another process is writing the same target.
  static absl::StatusOr<std::unique_ptr<Destination>> Create(const Target& target, bool durable);

  // Removes the drafts of a process that is about to end without unwinding. Thread-safe; no draft
  // is published afterwards.
  static void AbandonAll();

  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  ~Destination();

  // The file to write, or the folder to fill.
  std::filesystem::path draft() const { return stage_ / path_.filename(); }

  // These two add a file to the folder.
  absl::Status Write(const std::string& name, std::string_view text) const;
  absl::Status Copy(const std::string& name, const std::string& from) const;

  absl::Status Publish();

 private:
  Destination() = default;

  absl::Status LimitAccess() const;

  Target target_;
  bool durable_ = true;
  std::filesystem::path path_;
  std::filesystem::path stage_;
  UniqueFd lock_;  // Of the stage, once it is ours.
};

}  // namespace quantd::checkpoint
