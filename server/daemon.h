// The life of the daemon, from opening its devices to its exit.

#pragma once

#include <chrono>
#include <string>

#include "absl/status/status.h"
#include "kernels/open_devices.h"
#include "server/engine/limits.h"

namespace quantd {

struct DaemonOptions {
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9464";  // Or "off".
  DeviceOptions devices;
  engine::Limits limits;
  std::chrono::duration<double> drain_timeout = std::chrono::seconds(25);
  bool exit_with_stdin = false;
};

// Serves until it is told to stop. Call it before the process starts any thread.
absl::Status RunDaemon(const DaemonOptions& options);

// Writes each device's report to stdout. Fails if a device disagrees with the reference.
absl::Status RunSelfTests(const DeviceOptions& options);

}  // namespace quantd
