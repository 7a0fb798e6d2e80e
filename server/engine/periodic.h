#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

namespace quantd::engine {

// False if a stop is requested first.
inline bool SleepFor(std::chrono::duration<double> time, const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  return !never.wait_for(lock, stop, time, [&] { return stop.stop_requested(); });
}

// Runs a chore after each interval, on a thread of its own, until it is destroyed. Declare it after
// the members that the chore uses.
class Periodic {
 public:
  Periodic(std::chrono::duration<double> interval, std::function<void()> chore)
      : thread_([interval, chore = std::move(chore)](const std::stop_token& stop) {
          while (SleepFor(interval, stop)) chore();
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace quantd::engine
