#pragma once

#include <any>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "formats/status.h"
#include "server/engine/call.h"

namespace quantd::engine {

// Threads for work that callers may stop waiting for, such as reading from a store that hangs.
// A task that has started always finishes, so a load that outlasts one deadline still serves the
// next call. Thread-safe.
class BackgroundTasks {
 public:
  struct Options {
    // Callers with the same key share one task while it waits or runs. Empty shares nothing.
    std::string key;
    // If set, callers get DeadlineExceeded once the task is this old, and it runs all the same.
    std::optional<Clock::duration> patience;
  };

  // Errors speak of "the queue for `name`".
  BackgroundTasks(std::string name, int threads, int64_t max_waiting);
  BackgroundTasks(const BackgroundTasks&) = delete;
  BackgroundTasks& operator=(const BackgroundTasks&) = delete;
  ~BackgroundTasks();

  // Waits for work(own), a StatusOr<T>, unless the caller gives up first. So `work` must own what
  // it uses; `own` is a call that gives up when this object is destroyed.
  template <typename T, typename Work>
  absl::StatusOr<T> Run(const Options& options, const Call& call, Work work) {
    const auto erased = [work = std::move(work)](Call& own) -> absl::StatusOr<std::any> {
      ABSL_ASSIGN_OR_RETURN(T value, work(own));
      return std::any(std::move(value));
    };
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const std::any> result,
                          RunErased(options, call, erased));
    return std::any_cast<T>(*result);
  }

 private:
  using AnyWork = std::function<absl::StatusOr<std::any>(Call&)>;
  struct Task;

  absl::StatusOr<std::shared_ptr<const std::any>> RunErased(const Options& options,
                                                            const Call& call, AnyWork work);
  void Serve();

  const std::string name_;
  const int thread_count_;
  const int64_t max_waiting_;
  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;  // Guards what follows, and the tasks.
  std::condition_variable queued_;
  std::list<std::shared_ptr<Task>> queue_;  // In the order of their rounds.
  uint64_t round_ = 0;
  absl::flat_hash_map<std::string, std::shared_ptr<Task>> by_key_;
  int64_t callers_ = 0;
  std::vector<std::jthread> threads_;  // Started by the first task.
};

}  // namespace quantd::engine
