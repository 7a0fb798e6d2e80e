#pragma once

#include <atomic>
#include <cstdint>
#include <stop_token>
#include <thread>

#include "server/store/store.h"

namespace quantd::engine {

// Sweeps a store and reports its unmarked weights, soon after the start and then every 15 minutes.
// It takes a small, fixed share of one core, however large the store is.
class StoreSweeper {
 public:
  // Both must outlive it. It counts each report in `errors`.
  StoreSweeper(const store::Store& store, std::atomic<int64_t>& errors);

 private:
  void Run(const std::stop_token& stop);
  void ReportUnmarked(store::Store::GoOn go_on);

  const store::Store& store_;
  std::atomic<int64_t>& errors_;
  std::jthread thread_;
};

}  // namespace quantd::engine
