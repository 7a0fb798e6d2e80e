#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace quantd::checkpoint {

// Refuses a `target` that is `source` or holds it, that is of the other kind, or that exists
// unless `force` is set. An empty folder does not count as existing.
absl::Status CheckTarget(const std::string& target, const std::string& source, bool is_folder,
                         bool force);

// A file or folder that is drafted in a hidden folder beside its path, and then appears whole. The
// draft goes with this object; if the process is killed, with the next one for the same path.
class Destination {
 public:
  struct Options {
    bool is_folder = false;
    bool force = false;
    bool durable = true;
  };

  // Fails as CheckTarget does, or if another process is writing the same target.
  static absl::StatusOr<std::unique_ptr<Destination>> Create(const std::string& target,
                                                             const std::string& source,
                                                             const Options& options);

  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  ~Destination();

  const Options& options() const { return options_; }
  // The file to write, or the folder to fill.
  std::filesystem::path draft() const { return stage_ / path_.filename(); }

  // These two add a file to the folder.
  absl::Status Write(const std::string& name, std::string_view text) const;
  absl::Status Copy(const std::string& name, const std::string& from) const;

  absl::Status Publish();

 private:
  Destination() = default;

  std::string target_;
  std::string source_;
  Options options_;
  std::filesystem::path path_;
  std::filesystem::path stage_;
  int lock_ = -1;  // A descriptor of the stage, once it is ours.
};

}  // namespace quantd::checkpoint
