#include "formats/parallel.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/base/no_destructor.h"
#include "formats/host_device.h"

namespace quantd {
namespace {

// Below this many elements, sharing the work costs more than doing it.
constexpr int64_t kMinRangeCost = 1 << 16;
// Threads change jobs only between ranges, so a long job must not hold them for long.
constexpr int64_t kMaxRangeCost = 1 << 22;
constexpr int kRangesPerThread = 8;
// Waking a thread can take longer than a whole job, above all in a virtual machine. So threads spin
// for this long before they sleep.
constexpr std::chrono::milliseconds kLookOut(1);
// A yield that takes longer has let another thread run, which needs the core more.
constexpr std::chrono::microseconds kLongYield(50);

// Returns once `done`, which must be followed by a change of `signal` and its notification.
template <typename Done>
void Await(const std::atomic<uint32_t>& signal, const Done& done) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point limit = Clock::now() + kLookOut;
  for (uint32_t seen = signal; !done(); seen = signal) {
    if (const Clock::time_point now = Clock::now(); now < limit) {
      std::this_thread::yield();
      if (Clock::now() - now > kLongYield) limit = now;
    } else {
      signal.wait(seen);
    }
  }
}

void Notify(std::atomic<uint32_t>& signal) {
  ++signal;
  signal.notify_all();
}

struct Job {
  absl::FunctionRef<void(int64_t, int64_t)> body;
  int64_t count;
  int64_t range_size;
  std::atomic<int64_t> next = 0;
  std::atomic<int> helpers = 0;  // It can rise only while the job is open.
};

// Workers only help: each caller runs ranges of its own job until none is left, so a job never
// waits behind another and nesting cannot deadlock.
class Workers {
 public:
  Workers() {
    for (int i = 1; i < HostThreadCount(); ++i) std::thread([this] { Help(); }).detach();
  }

  void Run(Job& job) {
    {
      const std::unique_lock lock = Lock();
      open_jobs_.push_back(&job);
      ++open_count_;
    }
    Notify(job_opened_);
    while (RunRange(job)) {
    }
    Await(helper_left_, [&] { return job.helpers == 0; });
  }

 private:
  // It is held for moments, and sleeping on it would cost a wake-up.
  std::unique_lock<std::mutex> Lock() {
    while (!mutex_.try_lock()) std::this_thread::yield();
    return {mutex_, std::adopt_lock};
  }

  [[noreturn]] void Help() {
    while (true) {
      Await(job_opened_, [this] { return open_count_ > 0; });
      Job* job = Join();
      if (job == nullptr) continue;
      while (RunRange(*job) && open_count_ == 1) {  // Several jobs take turns.
      }
      --job->helpers;
      Notify(helper_left_);
    }
  }

  Job* Join() {
    const std::unique_lock lock = Lock();
    if (open_jobs_.empty()) return nullptr;
    Job* job = open_jobs_[turn_++ % open_jobs_.size()];
    ++job->helpers;
    return job;
  }

  // False if none was left. The job is closed before its caller can find that.
  bool RunRange(Job& job) {
    const int64_t begin = job.next.fetch_add(job.range_size);
    const int64_t end = std::min(begin + job.range_size, job.count);
    if (end == job.count) Close(job);
    if (begin >= end) return false;
    job.body(begin, end);
    return true;
  }

  void Close(Job& job) {
    const std::unique_lock lock = Lock();
    open_count_ -= static_cast<int>(std::erase(open_jobs_, &job));
  }

  std::mutex mutex_;
  std::vector<Job*> open_jobs_;
  size_t turn_ = 0;
  std::atomic<int> open_count_ = 0;
  std::atomic<uint32_t> job_opened_ = 0;
  std::atomic<uint32_t> helper_left_ = 0;
};

// How many CPUs' time the container is granted; as good as unlimited outside one.
int64_t CpuQuota() {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? CeilDiv(quota, period) : INT32_MAX;
}

}  // namespace

int HostThreadCount() {
  static const int count = [] {
    cpu_set_t cpus;
    const int allowed = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
    return static_cast<int>(std::min<int64_t>(allowed, CpuQuota()));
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
