// The flags of quantd.

#include <CLI/CLI.hpp>
#include <chrono>
#include <climits>
#include <exception>
#include <iostream>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "formats/byte_text.h"
#include "formats/status.h"
#include "server/daemon.h"

namespace quantd {
namespace {

// gRPC's default limit, which clients count on.
constexpr int64_t kMinMessageBytes = 4 << 20;
// A page of ListWeights must fit that limit too.
constexpr int64_t kMaxNameBytes = 2048;
constexpr int64_t kMaxBytes = int64_t{1} << 50;
constexpr double kMaxSeconds = 1e7;
constexpr int kUsageStatus = 2;

// Of a text such as "64MiB"; -1 if it is no size.
int64_t ParseSize(std::string text) {
  try {
    CLI::AsSizeValue(/*kb_is_1000=*/true)(text);
  } catch (const CLI::ValidationError&) {
    return -1;
  }
  int64_t bytes = 0;
  return absl::SimpleAtoi(text, &bytes) ? bytes : -1;
}

// Values are checked in callbacks, because CLI11 silently ignores a variable that fails a
// validator.
void AddSize(CLI::App& app, const char* name, int64_t& bytes, int64_t least, int64_t most,
             const char* help) {
  const auto set = [&bytes, name, least, most](const std::string& text) {
    bytes = ParseSize(text);
    if (bytes < least || bytes > most) {
      throw CLI::ValidationError(name, absl::StrCat(Quoted(text), " is no size from ",
                                                    ByteText(least), " to ", ByteText(most)));
    }
  };
  app.add_option_function<std::string>(name, set, help)
      ->type_name("SIZE")
      ->default_str(ByteText(bytes));
}

int ParseArch(const std::string& arch) {
  for (const int capability : {80, 86, 89, 90}) {
    if (arch == absl::StrCat("sm", capability)) return capability;
  }
  throw CLI::ValidationError("--force-arch",
                             absl::StrCat(Quoted(arch), " is not sm80, sm86, sm89 or sm90"));
}

void AddSeconds(CLI::App& app, const char* name, std::chrono::duration<double>& time, double least,
                const char* help) {
  const auto set = [&time, name, least](double seconds) {
    if (!(seconds >= least && seconds <= kMaxSeconds)) {
      throw CLI::ValidationError(name,
                                 absl::StrCat("use ", least, " to ", kMaxSeconds, " seconds"));
    }
    time = std::chrono::duration<double>(seconds);
  };
  app.add_option_function<double>(name, set, help)
      ->type_name("SECONDS")
      ->default_str(absl::StrCat(time.count()));
}

void AddFlags(CLI::App& app, DaemonOptions& options) {
  app.add_option("--listen", options.listen,
                 "Where to serve gRPC: HOST:PORT or unix:PATH. Port 0 picks a free one")
      ->type_name("ADDRESS")
      ->capture_default_str();
  app.add_option("--metrics-listen", options.metrics_listen,
                 "Where to serve /metrics: HOST:PORT, or off")
      ->type_name("ADDRESS")
      ->capture_default_str();
  app.add_option("--devices", options.devices.devices,
                 "auto (every GPU, or else the CPU), or a list of GPU numbers, cpu and reference")
      ->type_name("LIST")
      ->capture_default_str();
  app.add_option_function<std::string>(
         "--force-arch",
         [&](const std::string& arch) { options.devices.force_capability = ParseArch(arch); },
         "Use the kernels and the shared-memory limit of sm80, sm86, sm89 or sm90")
      ->type_name("ARCH");
  app.add_option("--disable-kernels", options.devices.disabled_kernels,
                 "GPU kernels to do without; the next in the table takes over")
      ->type_name("LIST")
      ->delimiter(',');

  engine::Limits& limits = options.limits;
  AddSize(app, "--max-message-bytes", limits.max_message_bytes, kMinMessageBytes, INT_MAX,
          "The largest request, such as 64MiB");
  AddSize(app, "--max-tensor-bytes", limits.max_tensor_bytes, 1, kMaxBytes,
          "The largest tensor, in or out");
  AddSize(app, "--max-buffer-bytes", limits.max_buffer_bytes, 1, kMaxBytes,
          "The most that all buffers together may hold");
  AddSize(app, "--max-name-bytes", limits.max_name_bytes, 1, kMaxNameBytes,
          "The longest name of a weight");
  AddSeconds(app, "--buffer-lease", limits.buffer_lease, 0.01, "How long an unused buffer lives");
  AddSeconds(app, "--drain-timeout", options.drain_timeout, 0,
             "How long running calls may take once the daemon is told to stop");
  app.add_flag(
      "--exit-with-stdin", options.exit_with_stdin,
      "Stop when stdin reaches its end, as it does when a parent that holds the pipe dies");
}

int Main(int argc, char** argv) {
  CLI::App app("Serves quantize, pack, dequantize and quantized GEMM over gRPC.", "quantd");
  DaemonOptions options;
  AddFlags(app, options);
  bool self_test = false;
  app.add_flag("--self-test", self_test,
               "Compare each device with the reference, print a report, and exit");
  for (CLI::Option* flag : app.get_options()) {
    if (flag == app.get_help_ptr()) continue;
    const std::string name = absl::StrReplaceAll(flag->get_single_name(), {{"-", "_"}});
    flag->envname("QUANTD_" + absl::AsciiStrToUpper(name));
  }
  app.set_version_flag("--version", "quantd " QUANTD_VERSION);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }

  const absl::Status status = self_test ? RunSelfTests(options.devices) : RunDaemon(options);
  if (!status.ok()) std::cerr << "quantd: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace quantd

int main(int argc, char** argv) {
  try {
    return quantd::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "quantd: " << error.what() << '\n';
    return 1;
  }
}
