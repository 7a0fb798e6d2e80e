#include "server/daemon.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <iostream>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "formats/byte_text.h"
#include "formats/status.h"
#include "kernels/self_test.h"
#include "server/address.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/server.h"

namespace quantd {
namespace {

template <typename... Parts>
void Log(const Parts&... parts) {
  std::cerr << absl::StrCat("quantd: ", parts..., "\n");
}

// Makes SIGTERM and SIGINT readable from the returned descriptor. Threads inherit the mask.
int CatchStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  const int fd = signalfd(-1, &signals, SFD_CLOEXEC);
  PCHECK(fd >= 0);
  return fd;
}

// Returns the reason to stop, for the log.
std::string_view AwaitStop(int signal_fd, bool watch_stdin) {
  std::array<pollfd, 2> sources = {pollfd{.fd = signal_fd, .events = POLLIN},
                                   pollfd{.fd = watch_stdin ? STDIN_FILENO : -1, .events = POLLIN}};
  while (true) {
    if (poll(sources.data(), sources.size(), /*timeout=*/-1) < 0) continue;
    if (sources[0].revents != 0) return "got a signal to stop";
    std::array<char, 4096> ignored{};
    const ssize_t size = read(STDIN_FILENO, ignored.data(), ignored.size());
    if (size == 0 || (size < 0 && errno != EINTR && errno != EAGAIN)) return "stdin has closed";
  }
}

absl::StatusOr<Address> FreeAddress(std::string_view flag, std::string_view text) {
  absl::StatusOr<Address> address = Address::Parse(text);
  ABSL_RETURN_IF_ERROR(
      Prefixed(absl::StrCat(flag, ": "), address.ok() ? address->CheckFree() : address.status()));
  return address;
}

absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenAndLog(const DeviceOptions& options) {
  ABSL_ASSIGN_OR_RETURN(OpenedDevices opened, OpenDevices(options));
  for (const std::string& note : opened.notes) Log(note);
  for (const std::unique_ptr<Device>& device : opened.devices) {
    const DeviceInfo& info = device->info();
    std::string text = absl::StrCat(info.model, ", ", ByteText(info.memory_total_bytes));
    if (info.compute_capability != 0) absl::StrAppend(&text, ", sm", info.compute_capability);
    if (info.kernel_capability != info.compute_capability) {
      absl::StrAppend(&text, " with the kernels of sm", info.kernel_capability);
    }
    Log("using ", info.name, " (", text, ")");
  }
  return std::move(opened.devices);
}

}  // namespace

absl::Status RunDaemon(const DaemonOptions& options) {
  const int signal_fd = CatchStopSignals();
  // A parent that has closed our stdout or stderr must not end us in the middle of a call.
  PCHECK(std::signal(SIGPIPE, SIG_IGN) != SIG_ERR);

  ABSL_ASSIGN_OR_RETURN(Address address, FreeAddress("--listen", options.listen));
  std::optional<Address> metrics_address;
  if (options.metrics_listen.starts_with("unix:")) {
    return InvalidArgument("--metrics-listen is a Unix socket; use HOST:PORT, or off");
  }
  if (options.metrics_listen != "off") {
    ABSL_ASSIGN_OR_RETURN(metrics_address, FreeAddress("--metrics-listen", options.metrics_listen));
  }

  ABSL_ASSIGN_OR_RETURN(auto devices, OpenAndLog(options.devices));
  engine::Engine engine(std::move(devices), options.limits);
  metrics::Metrics metrics(engine, QUANTD_VERSION);
  if (metrics_address) {
    ABSL_ASSIGN_OR_RETURN(metrics_address->port, metrics.Serve(metrics_address->Text()));
  }
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<rpc::Server> server,
                        rpc::Server::Start(address.Uri(), engine, metrics));
  address.port = server->port();
  std::cout << "quantd ready: grpc=" << address.Text()
            << " metrics=" << (metrics_address ? metrics_address->Text() : "off") << '\n'
            << std::flush;

  Log(AwaitStop(signal_fd, options.exit_with_stdin), "; finishing the running calls");
  const bool drained = server->Drain(options.drain_timeout);
  if (!address.path.empty()) unlink(address.path.c_str());
  if (!drained) {
    Log("--drain-timeout has passed; leaving the running calls unfinished");
    _exit(0);
  }
  return absl::OkStatus();
}

absl::Status RunSelfTests(const DeviceOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const auto devices, OpenAndLog(options));
  std::cout << "quantd " << QUANTD_VERSION << " self-test\n";
  std::vector<std::string> failed;
  for (const std::unique_ptr<Device>& device : devices) {
    if (!RunSelfTest(*device, std::cout)) failed.push_back(device->info().name);
  }
  if (failed.empty()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the self-test failed on ", absl::StrJoin(failed, ", "),
                                          "; please send us the report"));
}

}  // namespace quantd
