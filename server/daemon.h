// The life of the daemon, from opening its devices to its exit.

#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "devices/open_devices.h"
#include "server/access/credentials.h"
#include "server/engine/engine.h"
#include "server/rpc/options.h"

namespace quantd {

using DeviceOpener = std::function<absl::StatusOr<OpenedDevices>(const DeviceOptions&)>;

// As the flags spell them.
struct DaemonOptions {
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";  // Or "off".
  std::string http_listen = "off";
  std::vector<std::string> http_hosts;
  std::string local_socket;
  access::CredentialFiles credentials;
  bool allow_unauthenticated = false;
  DeviceOptions devices;
  DeviceOpener open_devices = OpenDevices;
  bool require_gpu = false;
  engine::EngineOptions engine;
  std::vector<std::string> preload;
  rpc::Options rpc;
  std::map<std::string, double> limits;  // Those of `engine` and `rpc` by name, for the metrics.
  std::chrono::duration<double> drain_delay{};
  std::chrono::duration<double> drain_timeout = std::chrono::seconds(25);
  bool exit_with_stdin = false;
};

// Serves until it is told to stop. Call it before the process starts any thread. If a device is
// lost, or calls outlast the drain, it ends the process itself: a kernel cannot be cancelled.
absl::Status RunDaemon(const DaemonOptions& options);

// Writes each device's report to stdout. Fails if a device disagrees with the reference.
absl::Status RunSelfTests(const DaemonOptions& options);

// Fails unless the daemon that runs with these options is ready.
absl::Status Probe(const DaemonOptions& options);

}  // namespace quantd
