#include "bench/calls/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/status.h"

namespace quantd::bench {

absl::StatusOr<std::unique_ptr<Child>> Child::Start(std::vector<std::string> command) {
  int input[2];
  int output[2];
  if (pipe2(input, O_CLOEXEC) != 0 || pipe2(output, O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a pipe");
  }
  std::unique_ptr<Child> child(new Child);
  child->name_ = command[0];
  child->input_ = input[1];
  child->output_ = fdopen(output[0], "r");

  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(input[0]);
  close(output[1]);
  if (error != 0) return absl::ErrnoToStatus(error, absl::StrCat("cannot run ", command[0]));
  child->pid_ = pid;
  return child;
}

Child::~Child() {
  close(input_);
  if (pid_ > 0) waitpid(pid_, nullptr, 0);
  std::fclose(output_);
}

absl::StatusOr<std::string> Child::ReadLine() {
  char line[1024];
  if (std::fgets(line, sizeof(line), output_) != nullptr) return line;
  return absl::UnavailableError(absl::StrCat(name_, " ended early"));
}

absl::StatusOr<std::string> Child::ReadAddress() {
  ABSL_ASSIGN_OR_RETURN(const std::string line, ReadLine());
  for (std::string_view word : absl::StrSplit(line, absl::ByAsciiWhitespace())) {
    if (absl::ConsumePrefix(&word, "grpc=")) return std::string(word);
  }
  return absl::InternalError(absl::StrCat(name_, " printed no address: ", line));
}

}  // namespace quantd::bench
