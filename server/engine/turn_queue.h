#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/engine/call.h"
#include "server/engine/rounds.h"

namespace quantd::engine {

// The refusal of a call that finds `waiting` others in the queue for `what`.
absl::Status QueueFull(std::string_view what, int64_t waiting);

// Counts `call` among its tenant's waiting calls, as long as the result lives, unless that would be
// too many. `free_places` are those of the queue that it is about to enter.
absl::StatusOr<std::optional<Budget::Reservation>> ReserveWait(const Call& call,
                                                               int64_t free_places);

// Gives calls their turn, `width` at a time: round robin between tenants, and otherwise in order of
// arrival. It has no thread: each call runs on the one that brought it, so an idle queue costs no
// hand-over. A call that has its turn may take waiting ones along and do their work too.
// Thread-safe.
class TurnQueue {
 public:
  // What a call that may be taken along shows to others.
  struct Batchable {
    std::atomic<bool> is_abandoned = false;  // Its caller gave up after it was taken along.
  };

  // A place in the queue, and then the turn, which ends when this is destroyed.
  class Ticket {
   public:
    explicit Ticket(TurnQueue& queue, Batchable* batchable = nullptr)
        : queue_(queue), batchable_(batchable) {}
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // Takes a place without waiting, so that the call needs no thread meanwhile. True if it has to
    // wait: `on_due` is then called, on any thread and perhaps after the ticket has gone, once
    // Await need not. It must not block. Await must follow, and soon, since only that notices a
    // caller who gives up.
    bool Join(Call& call, std::function<void()> on_due);
    // Waits until the call has its turn or was served. A full queue refuses at once, and a call
    // whose caller gives up leaves it.
    absl::Status Await(Call& call);
    // True if another call took this one along, and has finished.
    bool served() const { return state_ == State::kServed; }

    // During the turn: offers each waiting batchable to `takes`, oldest first. Those that it takes
    // stay valid until ReleaseBatch, or the end of the turn.
    void TakeAlong(absl::FunctionRef<bool(Batchable&)> takes);
    // The same for the oldest alone. Null if none was taken.
    Batchable* TakeNext(absl::FunctionRef<bool(Batchable&)> takes);
    void ReleaseBatch();

    RoundPlace place;  // For the queue, under its mutex.

   private:
    enum class State : uint32_t { kWaiting, kHasTurn, kServed };

    absl::Status Enter(const Call& call);
    absl::Status Wait(const Call& call);
    void Wake(State state);
    void LeaveLine(Clock::time_point now);

    TurnQueue& queue_;
    Batchable* const batchable_;
    std::vector<Ticket*> taken_;
    std::optional<absl::Status> admission_;  // Once it has joined.
    std::function<void()> on_due_;
    // These three are set if it has had to wait.
    std::optional<Clock::time_point> entered_at_;
    std::list<Ticket*>::iterator entry_;
    std::optional<Budget::Reservation> tenants_place_;
    bool in_line_ = false;       // Guarded by the queue's mutex, as is the next.
    Clock::time_point left_at_;  // When it left the queue.

    // A futex, so that a thread that wakes up need not wait for any lock.
    std::atomic<State> state_ = State::kWaiting;
  };

  // Errors speak of "the queue for `name`".
  TurnQueue(std::string name, int64_t max_waiting, int width = 1)
      : name_(std::move(name)), max_waiting_(max_waiting), free_turns_(width) {}

  // The calls that are running or waiting.
  int depth() const { return depth_; }

 private:
  const std::string name_;
  const int64_t max_waiting_;
  std::atomic<int> depth_ = 0;

  std::mutex mutex_;         // Guards what follows.
  int free_turns_;           // 0 whenever a call waits.
  std::list<Ticket*> line_;  // In the order of their rounds.
  uint64_t round_ = 0;       // Of the last call that left the front of the queue.
};

}  // namespace quantd::engine
