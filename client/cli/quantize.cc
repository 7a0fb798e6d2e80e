#include "client/checkpoint/quantize.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "client/checkpoint/plan.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "formats/byte_text.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

// What became of each tensor.
class Report {
 public:
  explicit Report(const checkpoint::Plan& plan) : layout_(plan.layout), notes_(plan.notes) {}

  void AddKept(const checkpoint::Step& step, const SafetensorsEntry& entry) {
    kept_.Add({step.name, ShapeText(entry.shape), ByteText(entry.size_bytes), step.reason_to_keep});
    ++kept_count_;
    kept_bytes_ += entry.size_bytes;
  }

  void AddQuantized(const checkpoint::Step& step, const SafetensorsEntry& entry,
                    const checkpoint::Outcome& outcome) {
    quantized_.Add({step.name, ShapeText(entry.shape), Describe(outcome.scheme),
                    ByteText(entry.size_bytes), ByteText(outcome.size_bytes),
                    absl::StrFormat("%.2f%%", 100 * outcome.loss.relative_rms_error),
                    absl::StrFormat("%.2g", outcome.loss.max_abs_error)});
    ++quantized_count_;
    bytes_before_ += entry.size_bytes;
    bytes_after_ += outcome.size_bytes;
    dropped_ += outcome.loss.dropped_nonzeros;
    for (const std::string& note : outcome.notes) {
      notes_.push_back(absl::StrCat(Printable(step.name), ": ", Printable(note)));
    }
  }

  void Print(const std::string& target, double seconds) const {
    if (!kept_.empty()) std::cout << kept_ << '\n';
    std::cout << quantized_ << '\n';
    for (const std::string& note : notes_) std::cout << "Note: " << note << ".\n";
    if (dropped_ > 0) std::cout << "Pruned " << CountText(dropped_, "non-zero weight") << ".\n";
    const int64_t total = bytes_before_ + kept_bytes_;
    std::cout << absl::StrFormat(
        "Quantized %s, %.1f%% of the bytes, and left %d alone.\n"
        "Wrote %s in the layout %s: %s -> %s, in %s.\n",
        CountText(quantized_count_, "tensor"), 100.0 * bytes_before_ / total, kept_count_,
        Printable(target), layout_, ByteText(total), ByteText(bytes_after_ + kept_bytes_),
        TimeText(seconds));
  }

 private:
  std::string layout_;
  std::vector<std::string> notes_;
  Table kept_{{"LEFT ALONE", "SHAPE", ">SIZE", "WHY"}};
  Table quantized_{
      {"QUANTIZED", "SHAPE", "SCHEME", ">BEFORE", ">AFTER", ">RMS ERROR", ">MAX ERROR"}};
  size_t kept_count_ = 0;
  size_t quantized_count_ = 0;
  int64_t kept_bytes_ = 0;
  int64_t bytes_before_ = 0;
  int64_t bytes_after_ = 0;
  int64_t dropped_ = 0;
};

// Replaces the last line of a terminal.
void ShowProgress(std::string_view text) {
  if (isatty(STDERR_FILENO) == 1) std::cerr << absl::StrCat("\r\x1b[K", text);
}

absl::Status CarryOut(const checkpoint::Plan& plan, const client::Client& client,
                      const SafetensorsReader& source, SafetensorsWriter& target, Report& report) {
  const absl::Cleanup clear = [] { ShowProgress(""); };
  size_t done = 0;
  for (const checkpoint::Step& step : plan.steps) {
    ShowProgress(absl::StrCat("Tensor ", ++done, " of ", plan.steps.size()));
    const SafetensorsEntry& entry = source.entries().at(step.name);
    if (!step.reason_to_keep.empty()) {
      ABSL_RETURN_IF_ERROR(target.Copy(source, step.name));
      report.AddKept(step, entry);
      continue;
    }
    const auto outcome = checkpoint::QuantizeTensor(client, source, step, plan.layout, target);
    ABSL_RETURN_IF_ERROR(Prefixed(Quoted(step.name) + ": ", outcome.status()));
    report.AddQuantized(step, entry, *outcome);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckTarget(const std::string& target, const std::string& source, bool force) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::exists(fs::symlink_status(target, error))) return absl::OkStatus();
  if (fs::equivalent(target, source, error)) {
    return InvalidArgument(Quoted(target), " is the input itself; write to another file");
  }
  if (fs::exists(target, error) && !fs::is_regular_file(target, error)) {
    return InvalidArgument(Quoted(target), " is no regular file; name a .safetensors file");
  }
  if (force) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat(Quoted(target), " exists; add --force to replace it"));
}

absl::Status Quantize(const std::string& server, const client::ClientOptions& options,
                      const QuantizeArguments& arguments) {
  const auto start = std::chrono::steady_clock::now();
  ABSL_ASSIGN_OR_RETURN(const auto source, SafetensorsReader::Open(arguments.source));
  ABSL_RETURN_IF_ERROR(CheckTarget(arguments.target, arguments.source, arguments.force));
  ABSL_ASSIGN_OR_RETURN(
      const checkpoint::Plan plan,
      checkpoint::MakePlan(source.entries(), arguments.options, arguments.layout));
  ABSL_ASSIGN_OR_RETURN(SafetensorsWriter target,
                        SafetensorsWriter::Create(arguments.target, source.metadata()));
  ABSL_ASSIGN_OR_RETURN(const client::Client client,
                        server.empty() ? client::Client::StartLocal({.client = options})
                                       : client::Client::Connect(server, options));
  Report report(plan);
  ABSL_RETURN_IF_ERROR(CarryOut(plan, client, source, target, report));
  // A file may have appeared there in the meantime.
  ABSL_RETURN_IF_ERROR(CheckTarget(arguments.target, arguments.source, arguments.force));
  ABSL_RETURN_IF_ERROR(target.Commit());
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  report.Print(arguments.target, time.count());
  return absl::OkStatus();
}

}  // namespace quantd::cli
