// What the measurements of quantd_call_bench share: servers, a device of our own, and timing.

#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "bench/calls/child.h"
#include "bench/calls/usage.h"
#include "client/cpp/client.h"
#include "client/load/load.h"
#include "devices/device.h"

namespace quantd::bench {

struct Rig {
  Device& device;       // In this process.
  std::string devices;  // The same for a daemon's --devices.
  int shrink = 1;       // Divides the extents of the matrices.
  double seconds = 1;   // For each contender.
};

// A server in a process of its own, on a TCP port of the loopback interface.
struct Server {
  std::unique_ptr<Child> process;
  std::string address;
};
absl::StatusOr<Server> StartDaemon(const Rig& rig, const std::vector<std::string>& flags = {});
absl::StatusOr<Server> StartEcho(int threads, int64_t n);

// A random w4a16 matrix on the rig's device, and its product with a random x, which has been
// checked against the reference.
struct Problem {
  Quantized matrix;
  std::unique_ptr<ResidentWeight> resident;
  GemmCall call;
  Tensor y;
};
absl::StatusOr<Problem> MakeProblem(const Rig& rig, Quantized matrix, int64_t m = 1);
absl::StatusOr<Problem> MakeProblem(const Rig& rig, int64_t n, int64_t k, int64_t m = 1);

// Internal unless the two have the same bits.
absl::Status CheckSame(const Tensor& actual, const Tensor& expected);

using Contender = std::function<absl::StatusOr<client::RunInfo>(int caller)>;
Contender Bare(std::function<absl::Status()> call);
// These check each result. `problem` must outlive them.
Contender InProcess(const Rig& rig, const Problem& problem);
Contender Remote(const client::Client& client, const client::Weight& weight,
                 const Problem& problem);

// What a contender's calls cost its server and this process.
struct Costs {
  explicit Costs(const Server& server) : server_pid(server.process->pid()) {}

  void Add(absl::FunctionRef<void()> run);
  // On stderr.
  void Explain(std::string_view name, const load::Report& report) const;

  pid_t server_pid;
  Usage server;
  Usage client;
};

// Times the contenders in turns, so that a drift of the machine reaches them all alike. `costs` is
// empty, or has one for each.
absl::StatusOr<std::vector<load::Report>> Race(const Rig& rig,
                                               std::span<const Contender> contenders,
                                               int callers = 1, std::span<Costs> costs = {});

// One line of the table of results. A ratio meets its bar if it is no higher.
void PrintRow(std::string_view measure, std::string_view result, std::string_view bar, bool met);
void PrintRatio(std::string_view measure, double seconds, std::string_view baseline,
                double baseline_seconds, double bar);

}  // namespace quantd::bench
