#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::client {

// A daemon for this process alone, on a Unix socket in a directory that only this user can enter.
// Its stdin is a pipe from this process, so it ends with us however we end.
class PrivateDaemon {
 public:
  // Returns once it serves. An empty `program` is looked for beside this one, and then on PATH.
  static absl::StatusOr<std::unique_ptr<PrivateDaemon>> Start(
      const std::string& program, const std::vector<std::string>& flags);

  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  // Stops it and waits for it. One that does not stop is killed.
  ~PrivateDaemon();

  std::string address() const;
  std::string local_socket() const;
  // For a call that has lost its connection: how the daemon ended, and what to do. Thread-safe.
  std::string DescribeLoss() const;

 private:
  PrivateDaemon() = default;

  std::string directory_;
  int stdin_fd_ = -1;
  int log_fd_ = -1;
  pid_t pid_ = 0;
};

}  // namespace quantd::client
