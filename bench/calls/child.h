#pragma once

#include <sys/types.h>

#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::bench {

// A process whose stdin and stdout are pipes to this one. It must end when its stdin does.
class Child {
 public:
  static absl::StatusOr<std::unique_ptr<Child>> Start(std::vector<std::string> command);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  // Closes its stdin, and waits for it.
  ~Child();

  pid_t pid() const { return pid_; }

  // The next line that it prints.
  absl::StatusOr<std::string> ReadLine();
  // What follows "grpc=" in the next line.
  absl::StatusOr<std::string> ReadAddress();

 private:
  Child() = default;

  std::string name_;
  pid_t pid_ = -1;
  int input_ = -1;
  std::FILE* output_ = nullptr;
};

}  // namespace quantd::bench
