#include "client/cli/python.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "formats/status.h"
#include "formats/unique_fd.h"

namespace quantd::cli {
namespace {

namespace fs = std::filesystem;

// Runs the module that is its first argument. With -c, unlike -m, the working directory can be
// taken off the path first, so a model's folder cannot stand in for a library. Python's gRPC
// would complain of the experiments that are set for ours.
constexpr const char* kLauncher = R"(
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util, os, runpy
os.environ.pop("GRPC_EXPERIMENTS", None)
if not importlib.util.find_spec("quantd"):
    sys.exit(f"quantctl: {sys.executable} lacks the package quantd; pip install 'quantd[calibrate]',"
             " or name another Python in QUANTD_PYTHON")
runpy.run_module(sys.argv.pop(1), run_name="__main__")
)";

// A command line, and the array that exec wants of it.
class PythonCommand {
 public:
  PythonCommand(const char* module, const std::vector<std::string>& arguments) {
    const char* python = std::getenv("QUANTD_PYTHON");
    words_ = {python != nullptr && *python != '\0' ? python : "python3", "-c", kLauncher, module};
    words_.insert(words_.end(), arguments.begin(), arguments.end());
    for (std::string& word : words_) argv_.push_back(word.data());
    argv_.push_back(nullptr);
  }
  PythonCommand(const PythonCommand&) = delete;
  PythonCommand& operator=(const PythonCommand&) = delete;
  ~PythonCommand() = default;

  char* const* argv() const { return argv_.data(); }
  // The child has each first descriptor under the number of the second.
  absl::StatusOr<pid_t> Spawn(const std::vector<std::pair<int, int>>& descriptors) const {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const auto& [from, to] : descriptors) posix_spawn_file_actions_adddup2(&actions, from, to);
    pid_t pid = 0;
    const int error = posix_spawnp(&pid, argv_[0], &actions, nullptr, argv(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) return Failure(error);
    return pid;
  }
  absl::Status Failure(int error) const {
    return absl::ErrnoToStatus(
        error, absl::StrCat("cannot run ", Quoted(words_[0]), " (set QUANTD_PYTHON to a Python ",
                            "that has quantd with its extra `calibrate`)"));
  }

 private:
  std::vector<std::string> words_;
  std::vector<char*> argv_;
};

// A mistyped path mostly starts in a folder that exists, or ends as a file does.
bool IsHubName(const std::string& source) {
  const size_t slash = source.find('/');
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  std::error_code error;
  return slash != std::string::npos && slash + 1 < source.size() &&
         absl::ascii_isalnum(source[0]) &&
         std::ranges::count_if(source, is_plain) + 1 == std::ssize(source) &&
         !source.ends_with(".safetensors") && !fs::exists(source.substr(0, slash), error);
}

// Returns the model's folder in the cache. The module says on stderr why it failed.
absl::StatusOr<std::string> Fetch(const std::string& name) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  const UniqueFd ours(ends[0]);
  UniqueFd theirs(ends[1]);
  ABSL_ASSIGN_OR_RETURN(const pid_t pid,
                        PythonCommand("quantd._hub", {name}).Spawn({{ends[1], STDOUT_FILENO}}));
  theirs = {};
  std::string folder;
  for (char c = 0; read(ends[0], &c, 1) == 1;) folder += c;
  int status = 0;
  if (waitpid(pid, &status, 0) == pid && status == 0) return folder;
  return absl::NotFoundError(
      absl::StrCat(Quoted(name), " is no file or folder, and could not be fetched from the hub"));
}

std::vector<std::string> FlagsOf(const DataArguments& arguments) {
  return {absl::StrCat("--samples=", arguments.samples),
          absl::StrCat("--length=", arguments.length), "--device=" + arguments.device,
          "--data=" + arguments.data};
}

}  // namespace

absl::StatusOr<checkpoint::Checkpoint> OpenSource(const std::string& source) {
  if (!IsHubName(source)) return checkpoint::Checkpoint::Open(source);
  ABSL_ASSIGN_OR_RETURN(const std::string folder, Fetch(source));
  return checkpoint::Checkpoint::Open(folder);
}

absl::Status RunModel(const checkpoint::Checkpoint& source, const RewriteArguments& arguments,
                      ModelSession session) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket");
  }
  UniqueFd ours(ends[0]);
  UniqueFd theirs(ends[1]);
  ABSL_ASSIGN_OR_RETURN(const UniqueFd memory,
                        wire::MakeSealedMemory(checkpoint::Channel::kPieceBytes));
  ABSL_ASSIGN_OR_RETURN(wire::SharedMemory piece, wire::SharedMemory::Map(memory));
  std::vector<std::string> words = FlagsOf(arguments.calibration);
  words.insert(words.end(), {absl::StrCat("--socket=", ends[0]), absl::StrCat("--memory=", ends[1]),
                             "--", source.path()});
  // Nothing that a library prints may end up in the report.
  ABSL_ASSIGN_OR_RETURN(
      const pid_t pid,
      PythonCommand("quantd._calibrator", words)
          .Spawn({{ends[1], ends[0]}, {memory.get(), ends[1]}, {STDERR_FILENO, STDOUT_FILENO}}));
  theirs = {};
  // The daemon starts while Python loads its libraries.
  const absl::StatusOr<client::Client> client = ConnectToDaemon(arguments.options);
  absl::Status result = client.ok()
                            ? session(checkpoint::Channel(ours.get(), std::move(piece)), *client)
                            : client.status();
  ours = {};  // That ends the child.
  int status = 0;
  if (waitpid(pid, &status, 0) == pid && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL &&
      !result.ok()) {
    return absl::ResourceExhaustedError(
        "the process that runs the model was killed, perhaps for its memory; lower --samples or "
        "--length");
  }
  return result;
}

absl::Status Evaluate(const EvaluateArguments& arguments) {
  std::vector<std::string> words = FlagsOf(arguments.run);
  if (arguments.json) words.emplace_back("--json");
  words.insert(words.end(), {"--", arguments.source, arguments.target});
  const PythonCommand command("quantd._evaluate", words);
  execvp(command.argv()[0], command.argv());
  return command.Failure(errno);
}

}  // namespace quantd::cli
