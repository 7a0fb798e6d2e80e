#include "server/daemon.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <future>
#include <iostream>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "devices/self_test.h"
#include "formats/byte_text.h"
#include "formats/status.h"
#include "server/address.h"
#include "server/allocator.h"
#include "server/log.h"
#include "server/metrics/http.h"
#include "server/rpc/http_server.h"
#include "server/rpc/local_server.h"
#include "server/rpc/server.h"
#include "server/tracing/tracer.h"
#include "wire/latency.h"

namespace quantd {
namespace {

using engine::Clock;
using Seconds = std::chrono::duration<double>;

constexpr int kFaultStatus = 3;
// After a device is lost, for callers and probes to learn of it.
constexpr std::chrono::seconds kFaultLinger(2);
constexpr std::chrono::milliseconds kStallCheck(250);
constexpr std::chrono::milliseconds kDrainCheck(10);
constexpr std::chrono::seconds kReloadInterval(1);
constexpr std::chrono::seconds kTrimInterval(5);

// What tells the daemon to stop. Threads that start later inherit the signal mask.
class StopSources {
 public:
  explicit StopSources(bool watch_stdin) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    sources_[0] = {.fd = signalfd(-1, &signals, SFD_CLOEXEC), .events = POLLIN};
    sources_[1] = {.fd = watch_stdin ? STDIN_FILENO : -1, .events = POLLIN};
    PCHECK(sources_[0].fd >= 0);
  }

  // The reason to stop, for the log, if one comes within `time`.
  std::optional<std::string_view> Await(std::chrono::milliseconds time) {
    if (poll(sources_.data(), sources_.size(), static_cast<int>(time.count())) <= 0) return {};
    if (sources_[0].revents != 0) return "got a signal to stop";
    std::array<char, 4096> ignored{};
    const ssize_t size = read(STDIN_FILENO, ignored.data(), ignored.size());
    if (size == 0 || (size < 0 && errno != EINTR && errno != EAGAIN)) return "stdin has closed";
    return {};
  }

 private:
  std::array<pollfd, 2> sources_{};
};

void PrepareProcess() {
  ConfigureAllocator();
  wire::KeepGrpcOnOurThreads();
  // A parent that has closed our stdout or stderr must not end us in the middle of a call.
  PCHECK(std::signal(SIGPIPE, SIG_IGN) != SIG_ERR);
  // A limit on file sizes must fail one write to the store, like a full disk.
  PCHECK(std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;  // The usual 1024 is less than --max-streams.
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

absl::StatusOr<Address> FreeAddress(std::string_view flag, std::string_view text) {
  absl::StatusOr<Address> address = Address::Parse(text);
  ABSL_RETURN_IF_ERROR(
      Prefixed(absl::StrCat(flag, ": "), address.ok() ? address->CheckFree() : address.status()));
  return address;
}

// Nothing for "off".
absl::StatusOr<std::optional<Address>> FreePort(std::string_view flag, std::string_view text) {
  if (text == "off") return std::nullopt;
  if (text.starts_with("unix:")) {
    return InvalidArgument(flag, " is a Unix socket; use HOST:PORT, or off");
  }
  return FreeAddress(flag, text);
}

absl::Status CheckExposure(std::string_view flag, std::string_view text,
                           const DaemonOptions& options) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (!address.ok() || !address->IsBeyondLoopback()) return absl::OkStatus();
  if (!options.credentials.identify_callers() && !options.allow_unauthenticated) {
    return InvalidArgument(flag, " is ", Quoted(text),
                           ", where other machines may call; give --token-file or "
                           "--tls-client-ca, or else --allow-unauthenticated");
  }
  if (!options.credentials.token_file.empty() && options.credentials.tls_cert.empty()) {
    Log(LogLevel::kWarning, "no_tls",
        {{"flag", flag}, {"message", "tokens cross the network unencrypted"}});
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenAndLog(const DaemonOptions& options) {
  ABSL_ASSIGN_OR_RETURN(OpenedDevices opened, options.open_devices(options.devices));
  const auto is_gpu = [](const auto& device) { return device->info().compute_capability != 0; };
  if (options.require_gpu && std::ranges::none_of(opened.devices, is_gpu)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "--require-gpu is set, but --devices ", Quoted(options.devices.devices),
        " found no GPU; give the container one, as with --gpus all, and check the driver"));
  }
  for (const std::string& note : opened.notes) Log(LogLevel::kWarning, "note", {{"message", note}});
  for (const std::unique_ptr<Device>& device : opened.devices) {
    const DeviceInfo& info = device->info();
    std::vector<LogField> fields = {
        {"name", info.name}, {"model", info.model}, {"memory", ByteText(info.memory_total_bytes)}};
    if (is_gpu(device)) {
      fields.emplace_back("arch", absl::StrCat("sm", info.compute_capability));
      fields.emplace_back("kernels", absl::StrCat("sm", info.kernel_capability));
    }
    Log(LogLevel::kInfo, "device", fields);
  }
  return std::move(opened.devices);
}

// Null if tracing is off. A wrong variable does not stop the daemon: a platform may set them for
// every process, and OpenTelemetry asks that programs go on.
std::unique_ptr<tracing::Tracer> StartTracing(const std::string& instance_id) {
  const auto start = [&]() -> absl::StatusOr<std::unique_ptr<tracing::Tracer>> {
    ABSL_ASSIGN_OR_RETURN(auto settings, tracing::Settings::FromEnvironment());
    if (!settings) return nullptr;
    settings->resource.insert({{"service.name", "quantd"},
                               {"service.version", QUANTD_VERSION},
                               {"service.instance.id", instance_id}});
    const tracing::Collector& collector = settings->collector;
    ABSL_ASSIGN_OR_RETURN(tracing::Sender sender, collector.is_grpc
                                                      ? tracing::MakeGrpcSender(collector)
                                                      : tracing::MakeHttpSender(collector));
    Log(LogLevel::kInfo, "tracing",
        {{"collector", collector.Origin()},
         {"protocol", collector.is_grpc ? "grpc" : "http/protobuf"}});
    return std::make_unique<tracing::Tracer>(*std::move(settings), std::move(sender));
  };
  absl::StatusOr<std::unique_ptr<tracing::Tracer>> tracer = start();
  if (tracer.ok()) return *std::move(tracer);
  Log(LogLevel::kError, "tracing_off", {{"message", tracer.status().message()}});
  return nullptr;
}

std::shared_ptr<const void> PinOnAny(std::span<Device* const> devices,
                                     std::span<std::byte> memory) {
  for (Device* device : devices) {
    if (std::shared_ptr<const void> pin = device->Pin(memory)) return pin;
  }
  return nullptr;
}

class Daemon {
 public:
  explicit Daemon(const DaemonOptions& options)
      : options_(options), stop_(options.exit_with_stdin) {}

  absl::Status Run() {
    ABSL_RETURN_IF_ERROR(CheckAddresses());
    ABSL_ASSIGN_OR_RETURN(credentials_, access::Credentials::Load(options_.credentials));
    ABSL_RETURN_IF_ERROR(OpenEngine());
    tracer_ = StartTracing(engine_->instance_id());
    ABSL_RETURN_IF_ERROR(ServeMetrics());
    ABSL_RETURN_IF_ERROR(Preload());
    ABSL_RETURN_IF_ERROR(ServeCalls());
    std::optional<std::string_view> reason;
    while (!(reason = stop_.Await(kStallCheck))) KeepHouse();
    Log(LogLevel::kInfo, "stopping", {{"reason", *reason}});
    Drain();
    return absl::OkStatus();
  }

 private:
  absl::Status CheckAddresses() {
    ABSL_RETURN_IF_ERROR(CheckExposure("--listen", options_.listen, options_));
    ABSL_RETURN_IF_ERROR(CheckExposure("--http-listen", options_.http_listen, options_));
    ABSL_ASSIGN_OR_RETURN(address_, FreeAddress("--listen", options_.listen));
    if (options_.rpc.share_weights && options_.local_socket.empty()) {
      return InvalidArgument(
          "--share-weights needs --local-socket, over which weights are mapped; add it");
    }
    if (!options_.local_socket.empty()) {
      ABSL_RETURN_IF_ERROR(
          Prefixed("--local-socket: ", Address{.path = options_.local_socket}.CheckFree()));
      if (options_.local_socket == address_.path) {
        return InvalidArgument("--local-socket is the socket of --listen; give it its own");
      }
    }
    ABSL_ASSIGN_OR_RETURN(metrics_address_, FreePort("--metrics-listen", options_.metrics_listen));
    ABSL_ASSIGN_OR_RETURN(http_address_, FreePort("--http-listen", options_.http_listen));
    return absl::OkStatus();
  }

  absl::Status OpenEngine() {
    engine::EngineOptions options = options_.engine;
    options.on_fault = [this](const absl::Status& fault) {
      health_.Advance(Health::State::kFaulted);
      Log(LogLevel::kError, "device_lost", {{"message", fault.message()}});
    };
    ABSL_ASSIGN_OR_RETURN(auto devices, OpenAndLog(options_));
    std::vector<Device*> handles;
    handles.reserve(devices.size());
    for (const std::unique_ptr<Device>& device : devices) handles.push_back(device.get());
    ABSL_ASSIGN_OR_RETURN(engine_, engine::Engine::Open(std::move(devices), options));
    const auto pin = [handles](std::span<std::byte> memory) { return PinOnAny(handles, memory); };
    engine_->buffers().UsePinnedBlocks(pin);
    segments_.emplace(engine_->buffers(), options.limits, traffic_, pin);
    return absl::OkStatus();
  }

  absl::Status ServeMetrics() {
    metrics_.emplace(metrics::Sources{*engine_, traffic_, *credentials_, health_, QUANTD_VERSION,
                                      options_.limits, tracer_.get()});
    if (!metrics_address_) return absl::OkStatus();
    const auto scrape = [this] { return metrics_->Scrape(); };
    ABSL_ASSIGN_OR_RETURN(metrics_server_,
                          metrics::HttpServer::Start(metrics_address_->HostName(),
                                                     metrics_address_->port, scrape, health_));
    metrics_address_->port = metrics_server_->port();
    return absl::OkStatus();
  }

  // The gRPC port opens afterwards: a proxy skips a closed port, but would pass on an error.
  absl::Status Preload() {
    if (options_.preload.empty()) return absl::OkStatus();
    const Clock::time_point start = Clock::now();
    std::future<absl::Status> loading =
        std::async(std::launch::async, [this] { return engine_->Preload(options_.preload); });
    while (loading.wait_for(kDrainCheck) != std::future_status::ready) {
      if (const auto reason = stop_.Await(std::chrono::milliseconds(0))) {
        Log(LogLevel::kInfo, "stopping", {{"reason", *reason}});
        Exit(0);
      }
    }
    ABSL_RETURN_IF_ERROR(loading.get());
    Log(LogLevel::kInfo, "preloaded",
        {{"weights", options_.preload.size()}, {"seconds", engine::SecondsSince(start)}});
    return absl::OkStatus();
  }

  absl::Status ServeCalls() {
    backend_.emplace(*engine_, *metrics_, traffic_, *credentials_, health_, options_.rpc,
                     tracer_.get(), &*segments_);
    if (!options_.local_socket.empty()) {
      ABSL_ASSIGN_OR_RETURN(local_, rpc::LocalServer::Start(options_.local_socket, *backend_));
    }
    ABSL_ASSIGN_OR_RETURN(server_, rpc::Server::Start(address_.Uri(), *backend_));
    address_.port = server_->port();
    if (http_address_) {
      ABSL_ASSIGN_OR_RETURN(http_,
                            rpc::HttpServer::Start(*http_address_, options_.http_hosts, *backend_));
      http_address_->port = http_->port();
    }
    health_.Advance(Health::State::kServing);
    const std::string metrics = metrics_address_ ? metrics_address_->Text() : "off";
    const std::string http = http_address_ ? http_address_->Text() : "off";
    Log(LogLevel::kInfo, "ready",
        {{"version", QUANTD_VERSION},
         {"grpc", address_.Text()},
         {"metrics", metrics},
         {"http", http}});
    std::cout << "quantd ready: grpc=" << address_.Text() << " metrics=" << metrics
              << (http_address_ ? " http=" + http : "") << '\n'
              << std::flush;
    return absl::OkStatus();
  }

  void KeepHouse() {
    if (health_.state() == Health::State::kFaulted) {
      server_->EndStreams();
      std::this_thread::sleep_for(kFaultLinger);
      Exit(kFaultStatus);
    }
    server_->CancelStalled();
    if (Clock::now() >= next_trim_) {
      ReleaseFreeMemory();
      next_trim_ = Clock::now() + kTrimInterval;
    }
    if (Clock::now() < next_reload_) return;
    credentials_->Reload();
    next_reload_ = Clock::now() + kReloadInterval;
  }

  // False if `time` passes first.
  bool Await(Seconds time, absl::FunctionRef<bool()> done) {
    for (const auto deadline = Clock::now() + time; !done(); KeepHouse()) {
      if (Clock::now() >= deadline) return false;
      std::this_thread::sleep_for(kDrainCheck);
    }
    return true;
  }

  // gRPC's own grace period would close the port at once, so that probes see no NOT_SERVING.
  void Drain() {
    health_.Advance(Health::State::kLeaving);
    Await(options_.drain_delay, [] { return false; });
    health_.Advance(Health::State::kDraining);
    server_->EndStreams();
    if (!Await(options_.drain_timeout, [this] { return traffic_.running_calls == 0; })) {
      Log(LogLevel::kWarning, "drain_timeout",
          {{"unfinished_calls", traffic_.running_calls.load()}});
      Exit(0);
    }
    KeepHouse();
    if (http_ != nullptr && !http_->Stop()) Exit(0);
    if (tracer_ != nullptr && !tracer_->Stop()) Exit(0);
    RemoveSockets();
  }

  void RemoveSockets() const {
    if (server_ != nullptr && !address_.path.empty()) unlink(address_.path.c_str());
    if (local_ != nullptr) unlink(options_.local_socket.c_str());
  }

  [[noreturn]] void Exit(int status) const {
    RemoveSockets();
    if (tracer_ != nullptr) tracer_->Stop();
    _exit(status);
  }

  const DaemonOptions& options_;
  StopSources stop_;
  Address address_;
  std::optional<Address> metrics_address_;
  std::optional<Address> http_address_;
  Clock::time_point next_reload_;
  Clock::time_point next_trim_;

  // Each needs those before it.
  Health health_;
  metrics::Traffic traffic_;
  std::unique_ptr<access::Credentials> credentials_;
  std::unique_ptr<engine::Engine> engine_;
  std::optional<rpc::SegmentTable> segments_;
  std::unique_ptr<tracing::Tracer> tracer_;
  std::optional<metrics::Metrics> metrics_;
  std::unique_ptr<metrics::HttpServer> metrics_server_;
  std::optional<rpc::Backend> backend_;
  std::unique_ptr<rpc::LocalServer> local_;
  std::unique_ptr<rpc::Server> server_;
  std::unique_ptr<rpc::HttpServer> http_;
};

}  // namespace

absl::Status RunDaemon(const DaemonOptions& options) {
  PrepareProcess();
  return Daemon(options).Run();
}

absl::Status RunSelfTests(const DaemonOptions& options) {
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

absl::Status Probe(const DaemonOptions& options) {
  const absl::StatusOr<Address> address = Address::Parse(options.metrics_listen);
  if (!address.ok() || address->port == 0) {
    return InvalidArgument("--metrics-listen is ", Quoted(options.metrics_listen),
                           "; --probe needs the HOST:PORT of the daemon's metrics");
  }
  const std::string host = address->HostName();
  return metrics::ProbeReady(host == "0.0.0.0" ? "127.0.0.1"
                             : host == "::"    ? "::1"
                                               : host,
                             address->port);
}

}  // namespace quantd
