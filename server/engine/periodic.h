#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

namespace quantd::engine {

// Runs a chore after each interval, on a thread of its own, until it is destroyed. Declare it after
// the members that the chore uses.
class Periodic {
 public:
  Periodic(std::chrono::duration<double> interval, std::function<void()> chore)
      : thread_([interval, chore = std::move(chore)](const std::stop_token& stop) {
          std::mutex mutex;
          std::condition_variable_any never;
          std::unique_lock lock(mutex);
          while (!never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) {
            chore();
          }
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace quantd::engine
