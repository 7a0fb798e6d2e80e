#include "client/cpp/private_daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "formats/status.h"

namespace quantd::client {
namespace {

// Several GPUs take a while to start and check their kernels.
constexpr int kStartTimeoutMillis = 300'000;
// It has no caller left when it is told to stop, and so nothing to finish.
constexpr std::chrono::seconds kStopTimeout(2);
// A dying process closes its sockets a little before it can be waited for.
constexpr std::chrono::milliseconds kExitLag(500);
constexpr std::string_view kSocketName = "/quantd.sock";
constexpr std::string_view kLocalSocketName = "/local.sock";
// The settings that are meant for a daemon that others reach.
constexpr std::string_view kSharedSettings[] = {
    "QUANTD_LISTEN=",     "QUANTD_METRICS_LISTEN=", "QUANTD_LOCAL_SOCKET=",
    "QUANTD_STORE=",      "QUANTD_PRELOAD=",        "QUANTD_TLS_",
    "QUANTD_TOKEN_FILE=", "QUANTD_DRAIN_DELAY=",    "QUANTD_HTTP_"};

std::string DefaultProgram() {
  std::error_code error;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", error).replace_filename("quantd");
  return !error && access(beside.c_str(), X_OK) == 0 ? beside.string() : "quantd";
}

// $TMPDIR, if a socket in it has a path that is short enough and needs no escaping in a URI.
std::string TemporaryRoot() {
  constexpr size_t kMaxBytes = 70;
  const char* variable = std::getenv("TMPDIR");
  const std::string_view root = variable == nullptr ? "" : variable;
  const bool plain = std::ranges::all_of(root, [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("/._-").find(c) != std::string_view::npos;
  });
  const bool usable = plain && root.starts_with('/') && !root.starts_with("//") &&
                      root.size() <= kMaxBytes && access(variable, W_OK) == 0;
  return usable ? variable : "/tmp";
}

std::vector<char*> ChildEnvironment() {
  std::vector<char*> kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto begins = [&](std::string_view setting) { return text.starts_with(setting); };
    if (std::ranges::none_of(kSharedSettings, begins)) kept.push_back(*entry);
  }
  // Its log is kept in memory, and is read only if it fails.
  static char log_level[] = "QUANTD_LOG_LEVEL=error";
  kept.push_back(log_level);
  // A variable, which an older daemon ignores. One that the user has set comes first, and counts.
  static char share_weights[] = "QUANTD_SHARE_WEIGHTS=1";
  kept.push_back(share_weights);
  kept.push_back(nullptr);
  return kept;
}

// `stdio` become the child's descriptors 0, 1 and 2.
absl::StatusOr<pid_t> Spawn(std::vector<std::string> command, const std::array<int, 3>& stdio) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int fd = 0; fd < 3; ++fd) posix_spawn_file_actions_adddup2(&actions, stdio[fd], fd);
  // In a process group of its own it misses a terminal's Ctrl-C, which is ours to handle.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, argv[0], &actions, &attributes, argv.data(), ChildEnvironment().data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return pid;
  return absl::ErrnoToStatus(
      error, absl::StrCat("cannot start the daemon ", Quoted(command[0]),
                          " (put quantd beside this program or on PATH, or name a server)"));
}

// False if `fd` ends or stays silent before a whole line has come.
bool AwaitLine(int fd) {
  for (char c = 0; c != '\n';) {
    pollfd source{.fd = fd, .events = POLLIN};
    const int ready = poll(&source, 1, kStartTimeoutMillis);
    if (ready < 0 && errno == EINTR) continue;
    if (ready <= 0 || read(fd, &c, 1) != 1) return false;
  }
  return true;
}

std::string LastWords(int log_fd) {
  constexpr off_t kMaxBytes = 2000;
  std::string text(kMaxBytes, '\0');
  const off_t start = std::max<off_t>(lseek(log_fd, 0, SEEK_END) - kMaxBytes, 0);
  text.resize(std::max<ssize_t>(pread(log_fd, text.data(), text.size(), start), 0));
  absl::StripAsciiWhitespace(&text);
  return text.empty() ? "it said nothing" : text;
}

// How a child ended, if it does within `time`. It can be waited for again.
std::optional<siginfo_t> AwaitEnd(pid_t pid, std::chrono::milliseconds time) {
  for (const auto deadline = std::chrono::steady_clock::now() + time;
       std::chrono::steady_clock::now() < deadline;
       std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    siginfo_t end{};
    if (waitid(P_PID, pid, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || end.si_pid != 0) return end;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::unique_ptr<PrivateDaemon>> PrivateDaemon::Start(
    const std::string& program, const std::vector<std::string>& flags) {
  std::unique_ptr<PrivateDaemon> daemon(new PrivateDaemon);
  std::string directory = TemporaryRoot() + "/quantd-XXXXXX";
  if (mkdtemp(directory.data()) == nullptr) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot make ", directory, " for the daemon"));
  }
  daemon->directory_ = directory;

  std::array<int, 2> in = {-1, -1};
  std::array<int, 2> out = {-1, -1};
  const int log_fd = daemon->log_fd_ = memfd_create("quantd.log", MFD_CLOEXEC);
  const absl::Cleanup closer = [&] {
    for (const int fd : {in[0], out[0], out[1]}) close(fd);
  };
  const bool opened =
      log_fd >= 0 && pipe2(in.data(), O_CLOEXEC) == 0 && pipe2(out.data(), O_CLOEXEC) == 0;
  daemon->stdin_fd_ = in[1];
  if (!opened) return absl::ErrnoToStatus(errno, "cannot make pipes for the daemon");

  std::vector<std::string> command = {program.empty() ? DefaultProgram() : program,
                                      "--listen",
                                      daemon->address(),
                                      "--local-socket",
                                      daemon->local_socket(),
                                      "--metrics-listen",
                                      "off",
                                      "--exit-with-stdin"};
  command.insert(command.end(), flags.begin(), flags.end());
  ABSL_ASSIGN_OR_RETURN(daemon->pid_, Spawn(command, {in[0], out[1], log_fd}));
  close(std::exchange(out[1], -1));
  if (AwaitLine(out[0])) return daemon;
  kill(daemon->pid_, SIGKILL);
  return absl::UnavailableError(
      absl::StrCat("the daemon ", Quoted(command[0]), " did not start: ", LastWords(log_fd)));
}

PrivateDaemon::~PrivateDaemon() {
  close(stdin_fd_);
  close(log_fd_);
  if (pid_ != 0) {
    kill(pid_, SIGTERM);  // A fork of this process may hold the pipe open.
    if (!AwaitEnd(pid_, kStopTimeout)) kill(pid_, SIGKILL);
    while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  if (directory_.empty()) return;
  unlink(absl::StrCat(directory_, kSocketName).c_str());
  unlink(local_socket().c_str());
  rmdir(directory_.c_str());
}

std::string PrivateDaemon::DescribeLoss() const {
  const std::optional<siginfo_t> end = AwaitEnd(pid_, kExitLag);
  if (!end || end->si_pid == 0) return "the private daemon does not answer; try again";
  if (end->si_code == CLD_EXITED) {
    return absl::StrCat("the private daemon ended with status ", end->si_status, " (",
                        LastWords(log_fd_), "); try again");
  }
  return absl::StrCat(
      "the private daemon was killed by signal ", end->si_status,
      end->si_status == SIGKILL
          ? ", as happens when memory runs out; work on less at once (--max-memory, "
            "--jobs), or use a daemon elsewhere (--server)"
          : absl::StrCat(" (", LastWords(log_fd_), "); try again"));
}

std::string PrivateDaemon::address() const {
  return absl::StrCat("unix:", directory_, kSocketName);
}

std::string PrivateDaemon::local_socket() const {
  return absl::StrCat(directory_, kLocalSocketName);
}

}  // namespace quantd::client
