// quantize, convert and dequantize.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/strings/str_format.h"
#include "client/checkpoint/calibration.h"
#include "client/checkpoint/destination.h"
#include "client/cli/commands.h"
#include "client/cli/python.h"
#include "client/cli/report.h"
#include "client/cli/table.h"
#include "formats/byte_text.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Work;
using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::atomic<int> caught_signal = 0;

// Ends the process if the work does not stop soon after a signal, as when its daemon hangs.
void EndWhenSignalled(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kPeriod(100);
  constexpr int kPeriodsOfGrace = 10;
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  for (int waited = 0; waited < kPeriodsOfGrace; waited += caught_signal != 0) {
    if (never.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) return;
  }
  checkpoint::Destination::AbandonAll();
  std::raise(caught_signal);
}

// The first signal stops the work and removes the draft. A second ends the process at once.
void CatchSignals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // As under nohup.
    action.sa_handler = [](int signal) { caught_signal = signal; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

// Replaces the last line of a terminal.
void Show(std::string_view text) {
  if (isatty(STDERR_FILENO) == 1) std::cerr << absl::StrCat("\r\x1b[K", text);
}

std::string ProgressBar(int64_t done_bytes, int64_t total_bytes, double seconds) {
  constexpr int kWidth = 24;
  const double share = static_cast<double>(done_bytes) / total_bytes;
  const auto filled = static_cast<int>(share * kWidth);
  std::string text =
      absl::StrFormat("[%-*s] %3.0f%%", kWidth, std::string(filled, '#'), 100 * share);
  if (done_bytes == 0 || done_bytes == total_bytes) return text;
  return absl::StrFormat("%s of %s, %s/s, %.0f s left", text, ByteText(total_bytes),
                         ByteText(done_bytes / seconds), seconds / share - seconds);
}

checkpoint::RewriteOptions OptionsOf(const RewriteArguments& arguments) {
  checkpoint::RewriteOptions options = arguments.options;
  for (const std::string& path : {arguments.statistics, arguments.calibration.data}) {
    std::error_code error;
    if (std::filesystem::exists(path, error)) options.other_inputs.push_back(path);
  }
  return options;
}

absl::Status Run(Command command, const RewriteArguments& arguments,
                 absl::FunctionRef<absl::StatusOr<Work>(const Checkpoint&)> prepare) {
  const Clock::time_point start = Clock::now();
  ABSL_ASSIGN_OR_RETURN(const Checkpoint source, OpenSource(arguments.source));
  ABSL_ASSIGN_OR_RETURN(Work work, prepare(source));

  checkpoint::RewriteOptions options = OptionsOf(arguments);
  options.progress = [start](int64_t done_bytes, int64_t total_bytes) {
    Show(ProgressBar(done_bytes, total_bytes, SecondsSince(start)));
    return caught_signal == 0 ? absl::OkStatus() : absl::CancelledError("stopped");
  };
  CatchSignals();
  const std::jthread watchdog(EndWhenSignalled);
  const absl::Status status = checkpoint::Rewrite(source, work, options);
  Show("");
  if (!status.ok() && caught_signal != 0) std::raise(caught_signal);
  ABSL_RETURN_IF_ERROR(status);

  const Summary summary{command, arguments.source, options.target, options.dry_run,
                        SecondsSince(start)};
  arguments.json ? PrintJsonReport(work, summary) : PrintReport(work, summary);
  return absl::OkStatus();
}

absl::StatusOr<Work> PrepareCalibrated(const Checkpoint& source, const RewriteArguments& arguments,
                                       checkpoint::Journal& journal) {
  if (!source.is_folder()) {
    return InvalidArgument("--calibrate is set, but ", Quoted(source.path()),
                           " is a lone file; give the model's folder, which has its config");
  }
  checkpoint::Request request = arguments.request;
  ABSL_ASSIGN_OR_RETURN(Work plan, PrepareQuantize(source, request, {}));
  if (request.bits > 0) {
    ABSL_RETURN_IF_ERROR(CheckBudget(plan, request));
    plan.notes.emplace_back("--bits widens some of these layers, once it has run the model");
  }
  if (arguments.options.dry_run) return plan;
  checkpoint::RewriteOptions trial = OptionsOf(arguments);
  trial.dry_run = true;  // Any refusal comes before the long part.
  ABSL_RETURN_IF_ERROR(checkpoint::Rewrite(source, plan, trial));
  ABSL_RETURN_IF_ERROR(journal.Open(trial.target, trial.durable));
  const auto choose = [&](const auto& channel, const auto& client) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto sensitivities, MeasureSensitivities(plan, channel, client));
    request.choices = SpendBudget(plan, request, sensitivities);
    return absl::OkStatus();
  };
  if (request.bits > 0) {
    ABSL_RETURN_IF_ERROR(RunModel(source, arguments, choose));
    ABSL_ASSIGN_OR_RETURN(plan, PrepareQuantize(source, request, {}));
  }
  checkpoint::Calibrated calibrated;
  const auto calibrate = [&](const auto& channel, const auto& client) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(calibrated, Calibrate(plan, channel, client, journal));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(RunModel(source, arguments, calibrate));
  ABSL_ASSIGN_OR_RETURN(Work work, PrepareQuantize(source, request, {.journal = &journal}));
  for (const checkpoint::CacheScale& scale : calibrated.cache_scales) {
    ABSL_RETURN_IF_ERROR(work.Add(scale));
  }
  calibrated.bits = MeanBits(work);
  work.calibrated = calibrated;
  const auto has_too_few = [&](const checkpoint::Rounding& one) {
    return one.options.method == "gptq" && one.form.k > calibrated.tokens;
  };
  if (std::ranges::any_of(work.roundings, has_too_few)) {
    work.notes.push_back(absl::StrCat("some layers have more inputs than the data has tokens (",
                                      calibrated.tokens,
                                      "), so calibration gains little; give more"));
  }
  return work;
}

}  // namespace

absl::Status Quantize(const RewriteArguments& arguments) {
  std::optional<checkpoint::Statistics> statistics;
  checkpoint::Journal journal;
  const auto prepare = [&](const Checkpoint& source) -> absl::StatusOr<Work> {
    if (arguments.request.calibrates) return PrepareCalibrated(source, arguments, journal);
    if (arguments.statistics.empty()) return PrepareQuantize(source, arguments.request, {});
    ABSL_ASSIGN_OR_RETURN(statistics, checkpoint::Statistics::Open(arguments.statistics, source));
    return PrepareQuantize(source, arguments.request, {.statistics = &*statistics});
  };
  ABSL_RETURN_IF_ERROR(Run(Command::kQuantize, arguments, prepare));
  journal.Remove();
  return absl::OkStatus();
}

absl::Status Convert(const RewriteArguments& arguments) {
  return Run(Command::kConvert, arguments, [&](const Checkpoint& source) {
    return PrepareConvert(source, arguments.from, arguments.request.layout,
                          arguments.request.loader);
  });
}

absl::Status Dequantize(const RewriteArguments& arguments) {
  return Run(Command::kDequantize, arguments, [&](const Checkpoint& source) {
    return PrepareDequantize(source, arguments.from, arguments.dtype);
  });
}

}  // namespace quantd::cli
