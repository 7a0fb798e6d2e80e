// The threads that serve gRPC.
//
// Waking a thread costs more than a small GEMM, so a request runs on the thread that read it from
// its socket, and its reply is written by that thread too. Someone must poll meanwhile, and waking
// a stand-in for each request would bring the cost back. So there are two modes:
//
//   alone     One thread polls, and spins for a while after each event. When it turns to a Gemm, it
//             tells nobody. A parked thread looks twice a millisecond, and polls in its place if it
//             has been away for long.
//   crowded   Requests have overlapped lately, or come with no pause between them. Several threads
//             poll, and each that turns to a request is replaced at once.
//
// There are as many threads as requests that run or wait, and those not needed end after a while.
// With no traffic, all of them sleep.

#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

namespace grpc {
class CompletionQueue;
}  // namespace grpc

namespace quantd::rpc {

class Pollers {
 public:
  // What every tag on the queue points to.
  class Event {
   public:
    virtual void Complete(bool ok) = 0;

   protected:
    ~Event() = default;
  };

  // Within Complete, surrounds work that may take long or block.
  class Away {
   public:
    // Unless the work is `likely_brief`, another thread polls at once.
    explicit Away(Pollers& pollers, bool likely_brief = false);
    Away(const Away&) = delete;
    Away& operator=(const Away&) = delete;
    ~Away();

   private:
    Pollers& pollers_;
  };

  Pollers(grpc::CompletionQueue& queue, std::chrono::duration<double> busy_poll);
  // Waits for the threads, which end when the queue is shut down and empty.
  ~Pollers();

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  void Work();
  // False once the queue has ended.
  bool Poll(Lock& lock);
  // False if no event was waiting.
  bool TakeWaiting(Lock& lock);
  // Returns when the thread is to poll again, or false if it is to end.
  bool Park(Lock& lock);
  void Summon(Lock lock);
  int Wanted(Clock::time_point now) const { return now < crowded_until_ ? crowd_size_ : 1; }

  grpc::CompletionQueue& queue_;
  const Clock::duration busy_poll_;
  const int crowd_size_;
  std::atomic<int> unpaused_ = 0;  // Requests since the queue was last found empty.

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable summons_;
  std::condition_variable ended_;
  int polling_ = 0;  // With those that were summoned and are on their way.
  int away_ = 0;
  int parked_ = 0;    // Without them.
  int summoned_ = 0;  // Of the parked.
  bool watched_ = false;
  bool stopping_ = false;
  Clock::time_point crowded_until_;
  Clock::time_point last_departure_;
  std::thread last_ended_;  // Each thread that ends joins the one before.
  std::list<std::thread> running_;
};

}  // namespace quantd::rpc
