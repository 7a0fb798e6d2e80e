// The threads that serve gRPC, with alarms in the place of requests.

#include "server/rpc/pollers.h"

#include <grpcpp/completion_queue.h>
#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <future>
#include <latch>
#include <thread>
#include <utility>
#include <vector>

namespace quantd::rpc {
namespace {

// Enough for a crowd of eight.
constexpr int kCores = 32;

class PollersTest : public ::testing::Test {
 protected:
  ~PollersTest() override { queue_.Shutdown(); }

  // Returns the thread on which `work` ran.
  std::thread::id Serve(Pollers::Stay stay, std::function<void()> work) {
    Request request(pollers_, stay, std::move(work));
    std::future<std::thread::id> thread = request.thread.get_future();
    grpc::Alarm alarm;
    alarm.Set(&queue_, std::chrono::system_clock::now() + std::chrono::hours(1),
              static_cast<Pollers::Event*>(&request));
    alarm.Cancel();  // Delivers it at once. One that is due takes milliseconds.
    return thread.get();
  }

  void ServeAtOnce(int count) {
    std::latch all(count);
    std::vector<std::jthread> callers(count);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] { Serve(Pollers::Stay::kLong, [&] { all.arrive_and_wait(); }); });
    }
  }

 private:
  struct Request final : Pollers::Event {
    Request(Pollers& pollers, Pollers::Stay stay, std::function<void()> work)
        : pollers(pollers), stay(stay), work(std::move(work)) {}

    void Complete(bool /*ok*/) override {
      std::promise<std::thread::id> served = std::move(thread);
      {
        const Pollers::Away away(pollers, stay);
        work();
      }
      served.set_value(std::this_thread::get_id());
    }

    Pollers& pollers;
    const Pollers::Stay stay;
    const std::function<void()> work;
    std::promise<std::thread::id> thread;
  };

  grpc::CompletionQueue queue_;
  Pollers pollers_{queue_, /*busy_poll=*/{}, kCores};
};

// A crowd costs each request a wake-up, and a core with cold caches.
TEST_F(PollersTest, AfterACrowdOneThreadServesALoneCallerWhoNeverRests) {
  constexpr int kInARow = 100;
  ServeAtOnce(10);
  std::thread::id last;
  int in_a_row = 0;
  for (int i = 0; i < 50 * kInARow && in_a_row < kInARow; ++i) {
    const std::thread::id thread = Serve(Pollers::Stay::kBrief, [] {});
    in_a_row = std::exchange(last, thread) == thread ? in_a_row + 1 : 0;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  EXPECT_EQ(in_a_row, kInARow);
}

}  // namespace
}  // namespace quantd::rpc
