#include "server/engine/turn_queue.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "formats/status.h"

namespace quantd::engine {

absl::Status QueueFull(std::string_view what, int64_t waiting) {
  return absl::ResourceExhaustedError(
      absl::StrCat("the queue for ", what, " is full, with ", waiting,
                   " calls waiting; try again later, or raise the daemon's --max-queue"));
}

absl::StatusOr<std::optional<Budget::Reservation>> ReserveWait(const Call& call,
                                                               int64_t free_places) {
  const Tenant* tenant = call.tenant();
  if (tenant == nullptr) return std::nullopt;
  Budget& waiting = tenant->usage->waiting_calls;
  const int64_t most = tenant->max_queue.value_or(FairCount(waiting.used(), free_places));
  if (std::optional<Budget::Reservation> place = waiting.Reserve(1, most)) return place;
  const std::string excess = absl::StrCat("may have ", most, " calls waiting");
  return tenant->max_queue ? tenant->OverLimit(excess, "try again later", "max-queue")
                           : tenant->OverShare(excess, "try again later", "--max-queue");
}

bool TurnQueue::Ticket::Join(Call& call, std::function<void()> on_due) {
  on_due_ = std::move(on_due);
  admission_ = Enter(call);
  return entered_at_.has_value();
}

absl::Status TurnQueue::Ticket::Enter(const Call& call) {
  ABSL_RETURN_IF_ERROR(call.CheckWanted());
  const std::scoped_lock lock(queue_.mutex_);
  if (queue_.free_turns_ > 0) {
    --queue_.free_turns_;
    ++queue_.depth_;
    state_ = State::kHasTurn;
    return absl::OkStatus();
  }
  if (std::ssize(queue_.line_) >= queue_.max_waiting_) {
    return QueueFull(queue_.name_, queue_.max_waiting_);
  }
  ABSL_ASSIGN_OR_RETURN(tenants_place_,
                        ReserveWait(call, queue_.max_waiting_ - std::ssize(queue_.line_)));
  entry_ = JoinLine(queue_.line_, this, call.tenant(), queue_.round_);
  in_line_ = true;
  ++queue_.depth_;
  entered_at_ = Clock::now();
  return absl::OkStatus();
}

absl::Status TurnQueue::Ticket::Await(Call& call) {
  if (!admission_) admission_ = Enter(call);
  if (!entered_at_) return *admission_;
  absl::Status status = Wait(call);
  tenants_place_.reset();
  call.run().queue_seconds += std::chrono::duration<double>(left_at_ - *entered_at_).count();
  return status.ok() ? call.CheckWanted() : status;
}

absl::Status TurnQueue::Ticket::Wait(const Call& call) {
  const timespec poll{.tv_nsec = std::chrono::nanoseconds(kGiveUpPoll).count()};
  while (state_ == State::kWaiting) {
    if (absl::Status wanted = call.CheckWanted(); !wanted.ok()) {
      if (batchable_ != nullptr) batchable_->is_abandoned = true;
      const std::scoped_lock lock(queue_.mutex_);
      // If not, a running call is using its batchable, or its turn is on the way.
      if (in_line_) {
        queue_.line_.erase(entry_);
        --queue_.depth_;
        LeaveLine(Clock::now());
        return wanted;
      }
    }
    syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, State::kWaiting, &poll);
  }
  return absl::OkStatus();
}

void TurnQueue::Ticket::LeaveLine(Clock::time_point now) {
  in_line_ = false;
  left_at_ = now;
}

// The ticket may be gone as soon as its state has changed. Waking needs only the address.
void TurnQueue::Ticket::Wake(State state) {
  std::atomic<State>* const address = &state_;
  const std::function<void()> on_due = std::move(on_due_);
  *address = state;
  syscall(SYS_futex, address, FUTEX_WAKE_PRIVATE, 1);
  if (on_due) on_due();
}

void TurnQueue::Ticket::TakeAlong(absl::FunctionRef<bool(Batchable&)> takes) {
  const std::scoped_lock lock(queue_.mutex_);
  if (queue_.line_.empty()) return;
  const Clock::time_point now = Clock::now();
  taken_.reserve(queue_.line_.size());
  queue_.line_.remove_if([&](Ticket* other) {
    if (other->batchable_ == nullptr || !takes(*other->batchable_)) return false;
    other->LeaveLine(now);
    taken_.push_back(other);
    return true;
  });
}

TurnQueue::Batchable* TurnQueue::Ticket::TakeNext(absl::FunctionRef<bool(Batchable&)> takes) {
  const std::scoped_lock lock(queue_.mutex_);
  if (queue_.line_.empty()) return nullptr;
  Ticket* next = queue_.line_.front();
  if (next->batchable_ == nullptr || !takes(*next->batchable_)) return nullptr;
  taken_.push_back(next);
  queue_.line_.pop_front();
  queue_.round_ = next->place.round;
  next->LeaveLine(Clock::now());
  return next->batchable_;
}

void TurnQueue::Ticket::ReleaseBatch() {
  queue_.depth_ -= static_cast<int>(taken_.size());
  for (Ticket* other : taken_) other->Wake(State::kServed);
  taken_.clear();
}

TurnQueue::Ticket::~Ticket() {
  if (state_ != State::kHasTurn) return;
  Ticket* next = nullptr;
  {
    const std::scoped_lock lock(queue_.mutex_);
    --queue_.depth_;
    if (queue_.line_.empty()) {
      ++queue_.free_turns_;
    } else {
      next = queue_.line_.front();
      queue_.line_.pop_front();
      queue_.round_ = next->place.round;
      next->LeaveLine(Clock::now());
    }
  }
  // Grants the next turn first, so that it runs while the batch's callers wake.
  if (next != nullptr) next->Wake(State::kHasTurn);
  ReleaseBatch();
}

}  // namespace quantd::engine
