#include "formats/parallel.h"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "absl/base/no_destructor.h"
#include "formats/host_device.h"

namespace quantd {
namespace {

// Below this many elements, waking a thread costs more than the work.
constexpr int64_t kMinRangeCost = 1 << 16;
// Threads change jobs only between ranges, so a long job must not hold them for long.
constexpr int64_t kMaxRangeCost = 1 << 22;
constexpr int kRangesPerThread = 4;

struct Job {
  absl::FunctionRef<void(int64_t, int64_t)> body;
  int64_t count;
  int64_t range_size;
  int64_t next = 0;
  int64_t finished = 0;
};

// Workers only help: each caller runs ranges of its own job until none is left, so a job never
// waits behind another and nesting cannot deadlock.
class Workers {
 public:
  Workers() {
    for (int i = 1; i < HostThreadCount(); ++i) std::thread([this] { Help(); }).detach();
  }

  void Run(Job& job) {
    std::unique_lock lock(mutex_);
    open_jobs_.push_back(&job);
    job_opened_.notify_all();
    while (job.next < job.count) RunRange(job, lock);
    job_finished_.wait(lock, [&] { return job.finished == job.count; });
  }

 private:
  [[noreturn]] void Help() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_opened_.wait(lock, [this] { return !open_jobs_.empty(); });
      open_jobs_.splice(open_jobs_.end(), open_jobs_, open_jobs_.begin());  // Jobs take turns.
      RunRange(*open_jobs_.back(), lock);
    }
  }

  void RunRange(Job& job, std::unique_lock<std::mutex>& lock) {
    const int64_t begin = job.next;
    const int64_t end = job.next = std::min(begin + job.range_size, job.count);
    if (end == job.count) open_jobs_.remove(&job);
    lock.unlock();
    job.body(begin, end);
    lock.lock();
    job.finished += end - begin;
    if (job.finished == job.count) job_finished_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable job_finished_;
  std::list<Job*> open_jobs_;
};

}  // namespace

int HostThreadCount() {
  static const int count = [] {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
  }();
  return count;
}

void ParallelFor(int64_t count, int64_t cost_per_item,
                 absl::FunctionRef<void(int64_t, int64_t)> body) {
  if (count <= 0) return;
  const int64_t cost = std::max<int64_t>(cost_per_item, 1);
  const int64_t range_size = std::clamp(CeilDiv(count, kRangesPerThread * HostThreadCount()),
                                        CeilDiv(kMinRangeCost, cost), CeilDiv(kMaxRangeCost, cost));
  if (range_size >= count) return body(0, count);
  static absl::NoDestructor<Workers> workers;
  Job job{.body = body, .count = count, .range_size = range_size};
  workers->Run(job);
}

}  // namespace quantd
