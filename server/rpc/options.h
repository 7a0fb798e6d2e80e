#pragma once

#include <chrono>
#include <cstdint>

namespace quantd::rpc {

// How requests are let in and replies out. Each has a flag of the same name.
struct Options {
  int64_t max_streams = 4096;
  int64_t max_calls = 2048;
  int64_t max_request_bytes = int64_t{1} << 30;
  int64_t max_unsent_bytes = int64_t{512} << 20;
  std::chrono::duration<double> stall_timeout = std::chrono::seconds(60);
  std::chrono::duration<double> slow_call = std::chrono::seconds(1);
  std::chrono::duration<double> busy_poll = std::chrono::milliseconds(1);
  bool share_weights = false;
};

}  // namespace quantd::rpc
