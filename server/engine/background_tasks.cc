#include "server/engine/background_tasks.h"

#include <new>

#include "server/engine/rounds.h"
#include "server/engine/turn_queue.h"

namespace quantd::engine {

struct BackgroundTasks::Task {
  Options options;
  AnyWork work;
  Clock::time_point made_at = Clock::now();
  RoundPlace place;
  int callers = 0;
  bool started = false;
  std::optional<absl::StatusOr<std::any>> result;
  std::condition_variable finished;
};

BackgroundTasks::BackgroundTasks(std::string name, int threads, int64_t max_waiting)
    : name_(std::move(name)), thread_count_(threads), max_waiting_(max_waiting) {}

BackgroundTasks::~BackgroundTasks() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  threads_.clear();
}

absl::StatusOr<std::shared_ptr<const std::any>> BackgroundTasks::RunErased(const Options& options,
                                                                           const Call& call,
                                                                           AnyWork work) {
  absl::Status status = call.CheckWanted();
  if (!status.ok()) return status;
  std::shared_ptr<Task> task;  // Outlives the lock: a result may hold device memory.
  std::unique_lock lock(mutex_);
  if (callers_ >= max_waiting_ + thread_count_) return QueueFull(name_, max_waiting_);
  std::optional<Budget::Reservation> waiting;
  if (callers_ >= thread_count_) {
    ABSL_ASSIGN_OR_RETURN(waiting, ReserveWait(call, max_waiting_ + thread_count_ - callers_));
  }
  if (const auto found = by_key_.find(options.key); found != by_key_.end()) {
    task = found->second;
  } else {
    while (std::ssize(threads_) < thread_count_) threads_.emplace_back([this] { Serve(); });
    task = std::make_shared<Task>(options, std::move(work));
    JoinLine(queue_, task, call.tenant(), round_);
    if (!options.key.empty()) by_key_[options.key] = task;
    queued_.notify_one();
  }

  ++callers_;
  ++task->callers;
  while (!task->result && status.ok()) {
    if (options.patience && Clock::now() > task->made_at + *options.patience) {
      status = absl::DeadlineExceededError(absl::StrCat(name_, " does not answer"));
    } else if (task->finished.wait_for(lock, kGiveUpPoll) == std::cv_status::timeout) {
      lock.unlock();
      status = call.CheckWanted();
      lock.lock();
    }
  }
  --callers_;
  if (--task->callers == 0 && !task->started && !options.patience) {
    queue_.remove(task);
    by_key_.erase(options.key);
  }
  if (!status.ok()) return status;
  // A copy of the text: ThreadSanitizer cannot see the count that Abseil keeps of a shared status.
  const absl::Status& outcome = task->result->status();
  if (!outcome.ok()) return absl::Status(outcome.code(), outcome.message());
  return std::shared_ptr<const std::any>(task, &**task->result);
}

void BackgroundTasks::Serve() {
  struct OwnCall : Call {
    explicit OwnCall(const std::atomic<bool>& stopping) : stopping(stopping) {}
    absl::Status CheckWanted() const override {
      return stopping ? absl::UnavailableError("the daemon is shutting down") : absl::OkStatus();
    }
    const std::atomic<bool>& stopping;
  };
  while (true) {
    std::shared_ptr<Task> task;
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    task = std::move(queue_.front());
    queue_.pop_front();
    round_ = task->place.round;
    task->started = true;
    lock.unlock();

    OwnCall own(stopping_);
    absl::StatusOr<std::any> result;
    try {
      result = std::exchange(task->work, nullptr)(own);
    } catch (const std::bad_alloc&) {
      result = absl::ResourceExhaustedError("the host is out of memory; try again later");
    }

    lock.lock();
    by_key_.erase(task->options.key);
    task->result = std::move(result);
    task->finished.notify_all();
  }
}

}  // namespace quantd::engine
