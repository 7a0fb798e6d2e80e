#include "server/engine/device_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/log/check.h"

namespace quantd::engine {
namespace {

// Nothing announces that a caller has given up, so a waiting call looks this often.
constexpr std::chrono::milliseconds kGiveUpPoll(20);

}  // namespace

DeviceQueue::Ticket::Ticket(DeviceQueue& queue) : queue_(queue) {
  const std::scoped_lock lock(queue_.mutex_);
  place_ = queue_.line_.emplace(queue_.line_.end());
  ++queue_.depth_;
}

DeviceQueue::Ticket::~Ticket() {
  const std::scoped_lock lock(queue_.mutex_);
  const bool was_first = place_ == queue_.line_.begin();
  queue_.line_.erase(place_);
  --queue_.depth_;
  if (was_first && !queue_.line_.empty()) queue_.line_.front().notify_one();
}

absl::Status DeviceQueue::Ticket::AwaitTurn(Call& call) const {
  const Clock::time_point start = Clock::now();
  absl::Status wanted;
  for (bool first = false; !first && wanted.ok(); wanted = call.CheckWanted()) {
    std::unique_lock lock(queue_.mutex_);
    first = place_->wait_for(lock, kGiveUpPoll, [&] { return place_ == queue_.line_.begin(); });
  }
  call.run().device = queue_.device_->info().name;
  call.run().queue_seconds += SecondsSince(start);
  return wanted;
}

DevicePool::DevicePool(std::vector<std::unique_ptr<Device>> devices) {
  CHECK(!devices.empty());
  for (std::unique_ptr<Device>& device : devices) queues_.emplace_back(std::move(device));
}

DeviceQueue& DevicePool::LeastLoaded() {
  return *std::ranges::min_element(queues_, {}, &DeviceQueue::depth);
}

DeviceQueue& DevicePool::Roomiest() {
  return *std::ranges::max_element(queues_, {}, [](const DeviceQueue& queue) {
    return queue.device().info().memory_total_bytes - queue.device().memory_used_bytes();
  });
}

}  // namespace quantd::engine
