#include "server/engine/lane.h"

#include "formats/status.h"

namespace quantd::engine {

absl::Status QueueFull(std::string_view what, int64_t waiting) {
  return absl::ResourceExhaustedError(
      absl::StrCat("the queue for ", what, " is full, with ", waiting,
                   " calls waiting; try again later, or raise the daemon's --max-queue"));
}

absl::Status Lane::Ticket::Await(Call& call) {
  ABSL_RETURN_IF_ERROR(call.CheckWanted());
  std::unique_lock lock(lane_.mutex_);
  if (lane_.free_turns_ > 0) {
    --lane_.free_turns_;
    ++lane_.depth_;
    state_ = State::kHasTurn;
    return absl::OkStatus();
  }
  if (std::ssize(lane_.line_) >= lane_.max_waiting_) {
    return QueueFull(lane_.name_, lane_.max_waiting_);
  }
  const auto place = lane_.line_.insert(lane_.line_.end(), this);
  in_line_ = true;
  ++lane_.depth_;
  const Clock::time_point start = Clock::now();
  lock.unlock();

  absl::Status status = Wait(call, place);
  call.run().queue_seconds += std::chrono::duration<double>(left_at_ - start).count();
  return status.ok() ? call.CheckWanted() : status;
}

absl::Status Lane::Ticket::Wait(const Call& call, std::list<Ticket*>::iterator place) {
  while (true) {
    if (std::unique_lock lock(mutex_);
        changed_.wait_for(lock, kGiveUpPoll, [&] { return state_ != State::kWaiting; })) {
      return absl::OkStatus();
    }
    absl::Status wanted = call.CheckWanted();
    if (wanted.ok()) continue;
    if (cargo_ != nullptr) cargo_->is_abandoned = true;
    const std::scoped_lock lock(lane_.mutex_);
    if (!in_line_) continue;  // A running call is using its cargo, or its turn is on the way.
    lane_.line_.erase(place);
    --lane_.depth_;
    LeaveLine(Clock::now());
    return wanted;
  }
}

void Lane::Ticket::LeaveLine(Clock::time_point now) {
  in_line_ = false;
  left_at_ = now;
}

// Notifies under the lock, since the ticket may be gone as soon as that is released.
void Lane::Ticket::Wake(State state) {
  const std::scoped_lock lock(mutex_);
  state_ = state;
  changed_.notify_one();
}

void Lane::Ticket::TakeAlong(absl::FunctionRef<bool(Cargo&)> takes) {
  const std::scoped_lock lock(lane_.mutex_);
  if (lane_.line_.empty()) return;
  const Clock::time_point now = Clock::now();
  company_.reserve(lane_.line_.size());
  lane_.line_.remove_if([&](Ticket* other) {
    if (other->cargo_ == nullptr || !takes(*other->cargo_)) return false;
    other->LeaveLine(now);
    company_.push_back(other);
    return true;
  });
}

Lane::Cargo* Lane::Ticket::TakeNext(absl::FunctionRef<bool(Cargo&)> takes) {
  const std::scoped_lock lock(lane_.mutex_);
  if (lane_.line_.empty()) return nullptr;
  Ticket* next = lane_.line_.front();
  if (next->cargo_ == nullptr || !takes(*next->cargo_)) return nullptr;
  company_.push_back(next);
  lane_.line_.pop_front();
  next->LeaveLine(Clock::now());
  return next->cargo_;
}

void Lane::Ticket::ReleaseCompany() {
  lane_.depth_ -= static_cast<int>(company_.size());
  for (Ticket* other : company_) other->Wake(State::kServed);
  company_.clear();
}

Lane::Ticket::~Ticket() {
  if (state_ != State::kHasTurn) return;
  Ticket* next = nullptr;
  {
    const std::scoped_lock lock(lane_.mutex_);
    --lane_.depth_;
    if (lane_.line_.empty()) {
      ++lane_.free_turns_;
    } else {
      next = lane_.line_.front();
      lane_.line_.pop_front();
      next->LeaveLine(Clock::now());
    }
  }
  // The next turn first: it runs while the company wakes.
  if (next != nullptr) next->Wake(State::kHasTurn);
  ReleaseCompany();
}

}  // namespace quantd::engine
