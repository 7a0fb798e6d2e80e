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
// A streamed Gemm that finds its device busy is suspended, and its thread polls on. A few threads
// then answer a whole batch. Any other request that runs or waits has a thread, and those not
// needed end after a while. With no traffic, all of them sleep.

#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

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

  // How long a thread expects to be away.
  enum class Stay : uint8_t {
    kPassing,  // For less than a wake-up takes. It still counts as one of a crowd.
    kBrief,    // Only one of a crowd is replaced at once.
    kLong,
  };

  // Within Complete, surrounds work that may take long or block.
  class Away {
   public:
    explicit Away(Pollers& pollers, Stay stay = Stay::kLong);
    Away(const Away&) = delete;
    Away& operator=(const Away&) = delete;
    ~Away();

    // Makes a passing stay a brief one.
    void Linger();

   private:
    Pollers& pollers_;
    Stay stay_;
  };

  // An event that is on no queue of gRPC's. The members belong to Pollers.
  struct Suspension {
    Event* event = nullptr;  // Until it is ready.
    bool is_due = false;
    std::chrono::steady_clock::time_point since;
  };

  Pollers(grpc::CompletionQueue& queue, std::chrono::duration<double> busy_poll, int cores);
  // Waits for the threads, which end when the queue is shut down and empty.
  ~Pollers();

  // Within Complete: has some thread complete `event` after Resume, which may have come already, or
  // else after 5 to 10 ms.
  void Suspend(const std::shared_ptr<Suspension>& suspension, Event& event);
  void Resume(Suspension& suspension);

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Timer final : Event {
    explicit Timer(Pollers& pollers) : pollers(pollers) {}
    void Complete(bool /*ok*/) override { pollers.ResumeOverdue(); }
    void Set();

    Pollers& pollers;
    grpc::Alarm alarm;
  };

  void Work();
  // False if none was ready.
  bool TakeReady(Lock& lock);
  void ResumeOverdue();
  // Finds a stand-in for a thread that has left, if one is needed.
  void Replace(Lock lock, Stay stay, Clock::time_point now);
  // Takes an event if one is waiting.
  grpc::CompletionQueue::NextStatus Look(void*& tag, bool& ok);
  // False once the queue has ended.
  bool Poll(Lock& lock);
  // False if no event was waiting.
  bool TakeWaiting(Lock& lock);
  // Returns when the thread is to poll again, or false if it is to end.
  bool Park(Lock& lock);
  void Summon(Lock lock);
  void MakeReady(Event& event);
  // The threads that will soon look for ready events.
  int Awake() const { return polling_ - asleep_; }
  int Wanted(Clock::time_point now) const { return now < crowded_until_ ? crowd_size_ : 1; }

  grpc::CompletionQueue& queue_;
  const Clock::duration busy_poll_;
  const int crowd_size_;
  std::atomic<int> unpaused_ = 0;  // Requests since the queue was last found empty.
  std::atomic<bool> has_ready_ = false;
  std::atomic<int> asleep_ = 0;  // Of those that poll. It rises only under the mutex.

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable summons_;
  std::condition_variable ended_;
  int polling_ = 0;  // With those that were summoned and are on their way.
  int away_ = 0;
  int passing_ = 0;   // Of those.
  int parked_ = 0;    // Without them.
  int summoned_ = 0;  // Of the parked.
  bool watched_ = false;
  bool stopping_ = false;
  Clock::time_point crowded_until_;
  Clock::time_point last_departure_;
  // The oldest first, with some that are due already. The timer is set while there are any.
  std::deque<std::shared_ptr<Suspension>> suspended_;
  Timer timer_{*this};
  std::deque<Event*> ready_;  // While there are any, some thread is awake to take them.
  std::thread last_ended_;    // Each thread that ends joins the one before.
  std::list<std::thread> running_;
};

}  // namespace quantd::rpc
