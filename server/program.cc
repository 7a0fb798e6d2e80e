#include "server/program.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <climits>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "devices/host/host_device.h"
#include "formats/byte_text.h"
#include "formats/status.h"
#include "server/access/parse_size.h"
#include "server/log.h"

namespace quantd {
namespace {

using Seconds = std::chrono::duration<double>;

// gRPC's default limit, which clients count on.
constexpr int64_t kMinMessageBytes = 4 << 20;
// A page of ListWeights must fit that limit too.
constexpr int64_t kMaxNameBytes = 2048;
constexpr double kMaxSeconds = 1e7;
constexpr int kUsageStatus = 2;

struct Arguments {
  DaemonOptions daemon;
  LogOptions log;
  bool self_test = false;
  bool probe = false;
};

// Together they leave a sixth of the memory, or more, to running operations and to the program.
void FitToMemory(int64_t memory_bytes, DaemonOptions& options) {
  engine::Limits& limits = options.engine.limits;
  limits.max_buffer_bytes = std::min(limits.max_buffer_bytes, memory_bytes / 5 * 2);
  limits.max_weight_bytes = memory_bytes / 3;
  options.rpc.max_request_bytes = std::min(options.rpc.max_request_bytes, memory_bytes / 16);
  options.rpc.max_unsent_bytes = std::min(options.rpc.max_unsent_bytes, memory_bytes / 32);
}

std::string Underscored(std::string_view flag) {
  return absl::StrReplaceAll(flag, {{"--", ""}, {"-", "_"}});
}

int ParseArch(const std::string& arch) {
  for (const int capability : {80, 86, 89, 90}) {
    if (arch == absl::StrCat("sm", capability)) return capability;
  }
  throw CLI::ValidationError("--force-arch",
                             absl::StrCat(Quoted(arch), " is not sm80, sm86, sm89 or sm90"));
}

// Adds the flags of one heading. Values are checked in callbacks, because CLI11 silently ignores a
// variable that fails a validator.
class Flags {
 public:
  // Each size and count that is a limit is kept in `limits` too.
  Flags(CLI::App& app, const char* heading, std::map<std::string, double>& limits)
      : app_(app), limits_(limits) {
    app_.option_defaults()->group(heading);
  }

  void Text(const char* name, const char* type, std::string& text, const char* help) {
    app_.add_option(name, text, help)->type_name(type)->capture_default_str();
  }

  void List(const char* name, std::vector<std::string>& list, const char* help) {
    app_.add_option(name, list, help)->type_name("LIST")->delimiter(',');
  }

  void Switch(const char* name, bool& on, const char* help) { app_.add_flag(name, on, help); }

  // `choice` becomes the place of the value among `names`.
  template <typename Enum>
  void Choice(const char* name, const std::vector<std::string>& names, Enum& choice,
              const char* help) {
    const auto set = [name, names, &choice](const std::string& text) {
      const auto found = std::ranges::find(names, text);
      if (found == names.end()) {
        throw CLI::ValidationError(
            name, absl::StrCat(Quoted(text), " is not one of ", absl::StrJoin(names, ", ")));
      }
      choice = static_cast<Enum>(found - names.begin());
    };
    app_.add_option_function<std::string>(name, set, help)
        ->type_name(absl::StrJoin(names, "|"))
        ->default_str(names[static_cast<int>(choice)]);
  }

  void Size(const char* name, int64_t& bytes, const char* help, int64_t least = 1,
            int64_t most = access::kMaxSizeBytes) {
    const auto set = [&bytes, name, least, most,
                      &shown = Show(name, bytes)](const std::string& text) {
      shown = static_cast<double>(bytes = access::ParseSize(text));
      if (bytes < least || bytes > most) {
        throw CLI::ValidationError(name, absl::StrCat(Quoted(text), " is no size from ",
                                                      ByteText(least), " to ", ByteText(most)));
      }
    };
    app_.add_option_function<std::string>(name, set, help)
        ->type_name("SIZE")
        ->default_str(bytes == 0 ? "" : ByteText(bytes));
  }

  void Count(const char* name, int64_t& count, const char* help, int64_t least = 1) {
    const auto set = [&count, name, least, &shown = Show(name, count)](const std::string& text) {
      if (!absl::SimpleAtoi(text, &count) || count < least || count > INT_MAX) {
        throw CLI::ValidationError(
            name, absl::StrCat(Quoted(text), " is no number from ", least, " to ", INT_MAX));
      }
      shown = static_cast<double>(count);
    };
    app_.add_option_function<std::string>(name, set, help)
        ->type_name("COUNT")
        ->default_str(absl::StrCat(count));
  }

  void Time(const char* name, Seconds& time, const char* help, double least = 0,
            double most = kMaxSeconds) {
    const auto set = [&time, name, least, most](double seconds) {
      if (!(seconds >= least && seconds <= most)) {
        throw CLI::ValidationError(name, absl::StrCat("use ", least, " to ", most, " seconds"));
      }
      time = Seconds(seconds);
    };
    app_.add_option_function<double>(name, set, help)
        ->type_name("SECONDS")
        ->default_str(absl::StrCat(time.count()));
  }

 private:
  double& Show(const char* name, int64_t value) {
    return limits_[Underscored(name)] = static_cast<double>(value);
  }

  CLI::App& app_;
  std::map<std::string, double>& limits_;
};

void AddAccessFlags(CLI::App& app, DaemonOptions& options) {
  Flags add(app, "Access", options.limits);
  add.Text("--listen", "ADDRESS", options.listen,
           "Where to serve gRPC: HOST:PORT or unix:PATH. Port 0 picks a free one");
  add.Text("--metrics-listen", "ADDRESS", options.metrics_listen,
           "Where to serve /metrics, /healthz and /readyz: HOST:PORT, or off");
  add.Text("--http-listen", "ADDRESS", options.http_listen,
           "Where to serve the unary calls over HTTP, with JSON: HOST:PORT, or off");
  add.List("--http-hosts", options.http_hosts,
           "More names by which HTTP callers may reach a daemon without TLS");
  add.Text("--local-socket", "PATH", options.local_socket,
           "Where clients on this machine may ask for shared memory, to skip gRPC in Gemm");
  add.Switch(
      "--share-weights", options.rpc.share_weights,
      "Let read-write callers on that socket map weights, which they could then also change");
  access::CredentialFiles& files = options.credentials;
  add.Text("--tls-cert", "FILE", files.tls_cert, "The daemon's certificate chain, in PEM");
  add.Text("--tls-key", "FILE", files.tls_key, "Its private key");
  add.Text("--tls-client-ca", "FILE", files.tls_client_ca,
           "Demand of each client a certificate from one of these authorities");
  add.Text("--token-file", "FILE", files.token_file,
           "Demand a bearer token. Each line is `read-only TOKEN` or `read-write TOKEN`, and may "
           "go on with name=, prefix=, max-buffer-bytes=, max-weight-bytes= and max-queue=");
  add.Switch("--allow-unauthenticated", options.allow_unauthenticated,
             "Listen beyond loopback with neither tokens nor client certificates");
}

void AddPoolFlags(CLI::App& app, DaemonOptions& options) {
  Flags add(app, "Devices and store", options.limits);
  add.Text("--devices", "LIST", options.devices.devices,
           "auto (every GPU, or else the CPU), or a list of GPU numbers, cpu and reference");
  add.Switch("--require-gpu", options.require_gpu, "Fail to start without a GPU");
  app.add_option_function<std::string>(
         "--force-arch",
         [&](const std::string& arch) { options.devices.force_capability = ParseArch(arch); },
         "Use the kernels and the shared-memory limit of sm80, sm86, sm89 or sm90")
      ->type_name("ARCH");
  add.List("--disable-kernels", options.devices.disabled_kernels,
           "GPU kernels to do without; the next in the table takes over");
  add.Switch("--quantize-only", options.devices.quantizes_only,
             "Start sooner: GPUs check no GEMM kernel, and so hold no weights");
  add.Size("--device-budget", options.engine.limits.device_budget,
           "What weights may hold on each device; by default 80% of its free memory");
  add.Count("--max-batch-rows", options.engine.max_batch_rows,
            "Calls that wait for one weight run as one GEMM of up to so many rows; 0 is never", 0);
  add.Time("--busy-poll", options.rpc.busy_poll,
           "How long a thread spins for the next request before it sleeps", 0, 1);
  add.Text("--store", "DIR", options.engine.store,
           "Keep weights here, where they outlive the daemon and others may share them");
  add.List("--preload", options.preload, "Names of stored weights to load before serving");
  add.Time("--store-refresh", options.engine.store_refresh,
           "How soon another daemon's replace or delete takes effect here");
}

void AddLimitFlags(CLI::App& app, DaemonOptions& options) {
  Flags add(app, "Limits", options.limits);
  engine::Limits& limits = options.engine.limits;
  add.Size("--max-message-bytes", limits.max_message_bytes, "The largest request, such as 64MiB",
           kMinMessageBytes, INT_MAX);
  add.Size("--max-tensor-bytes", limits.max_tensor_bytes, "The largest tensor, in or out");
  add.Size("--max-output-bytes", limits.max_output_bytes, "The largest result of one call");
  add.Size("--max-buffer-bytes", limits.max_buffer_bytes, "All buffers together");
  add.Size("--max-segment-bytes", limits.max_segment_bytes,
           "The part of that, up to half, which local callers map; 0 is none", 0);
  add.Count("--max-buffers", limits.max_buffers, "The number of buffers");
  add.Time("--buffer-lease", limits.buffer_lease, "How long an unused buffer lives", 0.01);
  add.Size("--max-weight-bytes", limits.max_weight_bytes, "All weights in host memory together");
  add.Count("--max-weights", limits.max_weights, "The number of weights");
  add.Size("--max-name-bytes", limits.max_name_bytes, "The longest name of a weight", 1,
           kMaxNameBytes);
  add.Count("--max-queue", limits.max_queue, "The calls that wait in one queue");
  add.Count("--max-streams", options.rpc.max_streams, "Open gRPC calls and local links");
  add.Count("--max-calls", options.rpc.max_calls, "Requests being served, each on a thread");
  add.Size("--max-request-bytes", options.rpc.max_request_bytes,
           "All requests together, from their parsing to their end");
  add.Size("--max-unsent-bytes", options.rpc.max_unsent_bytes,
           "All replies that their callers have not read");
  add.Time("--stall-timeout", options.rpc.stall_timeout,
           "How long a caller may take to send or to read one message", 0.01);
}

void AddProcessFlags(CLI::App& app, Arguments& arguments) {
  DaemonOptions& options = arguments.daemon;
  Flags add(app, "Process", options.limits);
  add.Choice("--log-level", {"debug", "info", "warning", "error"}, arguments.log.level,
             "The least that is logged. debug has a line for every call");
  add.Choice("--log-format", {"text", "json"}, arguments.log.format, "Of the lines on stderr");
  add.Time("--slow-call", options.rpc.slow_call, "Log the stages of each call that takes so long");
  add.Time("--drain-delay", options.drain_delay,
           "How long to go on serving, as NOT_SERVING, once the daemon is told to stop");
  add.Time("--drain-timeout", options.drain_timeout, "How long running calls may take after that");
  add.Switch("--exit-with-stdin", options.exit_with_stdin,
             "Stop when stdin reaches its end, as it does when a parent that holds the pipe dies");
  add.Switch("--self-test", arguments.self_test,
             "Compare each device with the reference, print a report, and exit");
  add.Switch("--probe", arguments.probe,
             "Ask the daemon at --metrics-listen whether it is ready, and exit with 0 if so");
}

absl::Status Run(const Arguments& arguments) try {
  if (arguments.probe) return Probe(arguments.daemon);
  return arguments.self_test ? RunSelfTests(arguments.daemon) : RunDaemon(arguments.daemon);
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

}  // namespace

int RunProgram(int argc, char** argv, const DeviceOpener& open_devices) {
  Arguments arguments{.daemon = {.open_devices = open_devices}};
  FitToMemory(MakeCpuDevice()->info().memory_total_bytes, arguments.daemon);
  CLI::App app("Serves quantize, pack, dequantize and quantized GEMM over gRPC and HTTP.",
               "quantd");
  AddAccessFlags(app, arguments.daemon);
  AddPoolFlags(app, arguments.daemon);
  AddLimitFlags(app, arguments.daemon);
  AddProcessFlags(app, arguments);
  for (CLI::Option* flag : app.get_options()) {
    if (flag == app.get_help_ptr()) continue;
    flag->envname("QUANTD_" + absl::AsciiStrToUpper(Underscored(flag->get_single_name())));
  }
  app.set_version_flag("--version", "quantd " QUANTD_VERSION);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }

  StartLog(arguments.log);
  const absl::Status status = Run(arguments);
  if (!status.ok()) Log(LogLevel::kError, "failed", {{"message", status.message()}});
  return status.ok() ? 0 : 1;
}

}  // namespace quantd
