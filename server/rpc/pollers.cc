#include "server/rpc/pollers.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "server/log.h"
#include "wire/latency.h"

namespace quantd::rpc {
namespace {

using Next = grpc::CompletionQueue::NextStatus;

constexpr std::chrono::microseconds kWatchInterval(500);
// Replacing the poller sooner would only move the work to a core with cold caches.
constexpr std::chrono::microseconds kLongAbsence(200);
constexpr int kCrowdOfRequests = 3;
// How long after a request the watch goes on, and after an overlap the crowded mode.
constexpr std::chrono::milliseconds kMemory(5);
constexpr std::chrono::milliseconds kSuspensionTick(5);
// Answering so many takes about as long as waking another thread.
constexpr int kReadyForEachThread = 3;
constexpr std::chrono::seconds kSpareThreadLife(10);

}  // namespace

Pollers::Pollers(grpc::CompletionQueue& queue, std::chrono::duration<double> busy_poll, int cores)
    : queue_(queue),
      busy_poll_(std::chrono::ceil<Clock::duration>(busy_poll)),
      crowd_size_(std::clamp(cores / 4, 1, 8)) {
  // It is held for moments, so a thread that finds it taken spins a little before it sleeps.
  *mutex_.native_handle() = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
  Summon(Lock(mutex_));
}

Pollers::~Pollers() {
  Lock lock(mutex_);
  ended_.wait(lock, [&] { return running_.empty(); });
  if (last_ended_.joinable()) last_ended_.join();
}

Pollers::Away::Away(Pollers& pollers, Stay stay) : pollers_(pollers), stay_(stay) {
  const Clock::time_point now = Clock::now();
  Lock lock(pollers_.mutex_);
  --pollers_.polling_;
  if (stay == Stay::kPassing) ++pollers_.passing_;
  pollers_.last_departure_ = now;
  pollers_.unpaused_ = std::min(pollers_.unpaused_ + 1, kCrowdOfRequests);
  if (pollers_.away_++ > 0 || pollers_.unpaused_ == kCrowdOfRequests) {
    pollers_.crowded_until_ = now + kMemory;
  }
  pollers_.Replace(std::move(lock), stay, now);
}

void Pollers::Away::Linger() {
  const Clock::time_point now = Clock::now();
  Lock lock(pollers_.mutex_);
  --pollers_.passing_;
  stay_ = Stay::kBrief;
  pollers_.Replace(std::move(lock), stay_, now);
}

Pollers::Away::~Away() {
  const Lock lock(pollers_.mutex_);
  if (stay_ == Stay::kPassing) --pollers_.passing_;
  --pollers_.away_;
  ++pollers_.polling_;
}

void Pollers::Replace(Lock lock, Stay stay, Clock::time_point now) {
  const bool is_covered =
      polling_ >= Wanted(now) || (stay == Stay::kBrief && watched_ && now >= crowded_until_) ||
      (stay == Stay::kPassing && polling_ + passing_ >= Wanted(now) && (polling_ > 0 || watched_));
  const bool strands_ready = !ready_.empty() && Awake() == 0;
  if (!is_covered || strands_ready) Summon(std::move(lock));
}

void Pollers::Suspend(const std::shared_ptr<Suspension>& suspension, Event& event) {
  const Clock::time_point now = Clock::now();
  const Lock lock(mutex_);
  if (suspension->is_due) return MakeReady(event);  // This thread goes on to take it.
  suspension->event = &event;
  suspension->since = now;
  if (suspended_.empty()) timer_.Set();
  suspended_.push_back(suspension);
}

void Pollers::Resume(Suspension& suspension) {
  Lock lock(mutex_);
  suspension.is_due = true;
  if (suspension.event == nullptr) return;
  MakeReady(*std::exchange(suspension.event, nullptr));
  if (std::ssize(ready_) > int64_t{kReadyForEachThread} * Awake()) Summon(std::move(lock));
}

void Pollers::Timer::Set() {
  alarm.Set(&pollers.queue_, std::chrono::system_clock::now() + kSuspensionTick,
            static_cast<Event*>(this));
}

// This thread goes on to take them.
void Pollers::ResumeOverdue() {
  const Clock::time_point limit = Clock::now() - kSuspensionTick;
  const Lock lock(mutex_);
  for (; !suspended_.empty(); suspended_.pop_front()) {
    Suspension& oldest = *suspended_.front();
    if (oldest.event == nullptr) continue;
    if (oldest.since > limit) return timer_.Set();
    MakeReady(*std::exchange(oldest.event, nullptr));
  }
}

void Pollers::MakeReady(Event& event) {
  ready_.push_back(&event);
  has_ready_ = true;
}

bool Pollers::TakeReady(Lock& lock) {
  if (ready_.empty()) return false;
  Event* event = ready_.front();
  ready_.pop_front();
  has_ready_ = !ready_.empty();
  lock.unlock();
  event->Complete(true);
  lock.lock();
  return true;
}

void Pollers::Summon(Lock lock) {
  if (parked_ > 0) {
    --parked_;
    ++summoned_;
    ++polling_;
    lock.unlock();  // Waking a core takes long, above all in a virtual machine.
    summons_.notify_one();
    return;
  }
  try {
    running_.emplace_back(&Pollers::Work, this);
    ++polling_;
  } catch (const std::system_error& error) {
    // The next thread to finish its request polls.
    LogThrottled(LogLevel::kWarning, "no_thread", {{"message", error.what()}});
  }
}

void Pollers::Work() {
  Lock lock(mutex_);
  while (true) {
    if (TakeReady(lock)) continue;
    if (polling_ <= Wanted(Clock::now())) {
      if (Poll(lock)) continue;
      break;
    }
    // Parking while requests wait would cost a wake-up for each.
    if (TakeWaiting(lock) || !ready_.empty() || polling_ <= Wanted(Clock::now())) continue;
    --polling_;
    if (!Park(lock)) break;
  }
  const auto self = std::ranges::find(running_, std::this_thread::get_id(), &std::thread::get_id);
  std::thread previous = std::exchange(last_ended_, std::move(*self));
  running_.erase(self);
  ended_.notify_all();
  lock.unlock();
  if (previous.joinable()) previous.join();
}

// Every look must count. As a crowd breaks up, each thread serves one request and parks, and a lone
// caller would otherwise pass for a new crowd.
Next Pollers::Look(void*& tag, bool& ok) {
  const Next next = queue_.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
  if (next == Next::TIMEOUT && unpaused_ != 0) unpaused_ = 0;
  return next;
}

bool Pollers::Poll(Lock& lock) {
  const bool crowded = Clock::now() < crowded_until_;
  // A request that is running may want every core.
  const bool spins = !crowded && away_ == 0 && busy_poll_.count() > 0;
  lock.unlock();

  void* tag = nullptr;
  bool ok = false;
  Next next = Next::TIMEOUT;
  const auto look = [&] {
    next = Look(tag, ok);
    return next != Next::TIMEOUT;
  };
  if (!look() && spins) wire::SpinUntil(busy_poll_, [&] { return has_ready_ || look(); });
  if (next == Next::TIMEOUT) {
    lock.lock();
    if (!ready_.empty()) return true;
    ++asleep_;
    lock.unlock();
    // Spare pollers must come back, or they would take the sockets from the one that spins.
    const gpr_timespec deadline = crowded ? gpr_time_from_millis(kMemory.count(), GPR_TIMESPAN)
                                          : gpr_inf_future(GPR_CLOCK_MONOTONIC);
    next = queue_.AsyncNext(&tag, &ok, deadline);
    --asleep_;
  }
  if (next == Next::GOT_EVENT) static_cast<Event*>(tag)->Complete(ok);

  lock.lock();
  if (next != Next::SHUTDOWN) return true;
  stopping_ = true;
  summons_.notify_all();
  return false;
}

bool Pollers::TakeWaiting(Lock& lock) {
  lock.unlock();
  void* tag = nullptr;
  bool ok = false;
  const Next next = Look(tag, ok);
  if (next == Next::GOT_EVENT) static_cast<Event*>(tag)->Complete(ok);
  lock.lock();
  return next == Next::GOT_EVENT;
}

bool Pollers::Park(Lock& lock) {
  ++parked_;
  const Clock::time_point retirement = Clock::now() + kSpareThreadLife;
  while (summoned_ == 0) {
    const Clock::time_point now = Clock::now();
    if (polling_ == 0 && now - last_departure_ >= kLongAbsence && !stopping_) {
      --parked_;
      ++polling_;
      return true;
    }
    if (stopping_ || (now >= retirement && polling_ > 0)) {
      --parked_;
      return false;
    }
    if (watched_ || now - last_departure_ >= kMemory) {
      summons_.wait_for(lock, kSpareThreadLife);
    } else {
      watched_ = true;
      summons_.wait_for(lock, kWatchInterval);
      watched_ = false;
    }
  }
  --summoned_;
  return true;
}

}  // namespace quantd::rpc
