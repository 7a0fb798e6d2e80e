#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace quantd {

// Where the daemon is in its life, which every kind of health check reports. Thread-safe.
class Health {
 public:
  enum class State : uint8_t {
    kStarting,
    kServing,
    kLeaving,   // Still takes calls, while those who route them learn to stop.
    kDraining,  // Finishes the calls that it has.
    kFaulted,   // A device is lost.
  };

  // Never goes back to an earlier state.
  void Advance(State next) {
    State current = state_;
    while (current < next && !state_.compare_exchange_weak(current, next)) continue;
  }

  State state() const { return state_; }
  bool serving() const { return state() == State::kServing; }
  bool stopping() const { return state() >= State::kDraining; }
  std::string_view text() const {
    constexpr std::string_view kNames[] = {"starting", "serving", "leaving", "draining", "faulted"};
    return kNames[static_cast<int>(state())];
  }

 private:
  std::atomic<State> state_ = State::kStarting;
};

}  // namespace quantd
