// quantd_call_bench: what a call costs, beside bare gRPC and beside the same work in process.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "bench/calls/echo.h"
#include "bench/calls/measures.h"
#include "devices/open_devices.h"
#include "formats/parallel.h"

namespace quantd::bench {
namespace {

constexpr std::pair<const char*, absl::Status (*)(const Rig&)> kMeasures[] = {
    {"latency", MeasureLatency},
    {"batching", MeasureBatching},
    {"chain", MeasureChain},
    {"top-k", MeasureTopK},
    {"upload", MeasureUpload}};

int Main(int argc, char** argv) {
  CLI::App app("Measures what a call to quantd costs, and prints a table.", "quantd_call_bench");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  std::vector<std::string> names;
  for (const auto& [name, measure] : kMeasures) names.emplace_back(name);
  std::string device = "0";
  int shrink = 1;
  double seconds = 1;
  std::pair<int, int64_t> echo;
  app.add_option("MEASURE", names, "By default all")->take_all()->check(CLI::IsMember(names));
  app.add_option("--device", device, "A GPU's number, or cpu")->capture_default_str();
  app.add_option("--shrink", shrink, "Divide the matrices' extents by this, for a trial")
      ->check(CLI::IsMember({1, 2, 4, 8, 16}));
  app.add_option("--seconds", seconds, "For each contender")
      ->check(CLI::Range(0.01, 60.0))
      ->capture_default_str();
  app.add_option("--echo", echo)->group("");
  CLI11_PARSE(app, argc, argv);

  client::PreferLatency();
  if (echo.first > 0) ServeEcho(echo.first, echo.second);
  const absl::StatusOr<OpenedDevices> opened = OpenDevices({.devices = device});
  if (!opened.ok()) {
    std::cerr << "quantd_call_bench: " << opened.status().message() << '\n';
    return 1;
  }
  const Rig rig = {*opened->devices[0], device, shrink, seconds};
  std::cout << rig.device.info().model << ", " << HostThreadCount() << " cores\n\n"
            << "| Measure | Result | Bar | Met |\n|---|---|---|---|\n";
  int failures = 0;
  for (const auto& [name, measure] : kMeasures) {
    if (std::ranges::count(names, name) == 0) continue;
    if (const absl::Status status = measure(rig); !status.ok()) {
      std::cerr << "quantd_call_bench: " << name << ": " << status.message() << '\n';
      ++failures;
    }
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace quantd::bench

int main(int argc, char** argv) { return quantd::bench::Main(argc, argv); }
