#include "server/engine/device_pool.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace quantd::engine {
namespace {

bool IsHost(const DeviceInfo& info) { return info.compute_capability == 0; }

int64_t WeightBudget(const DeviceInfo& info, int64_t memory_bytes, const Limits& limits) {
  if (limits.device_budget > 0) return std::min(limits.device_budget, memory_bytes);
  // The rest is for the inputs, scratch and results of calls.
  const int64_t share = memory_bytes / 5 * 4;
  // On the CPU, a resident weight is its plain form.
  return IsHost(info) ? std::min(share, limits.max_weight_bytes) : share;
}

std::list<PoolDevice> Enlist(std::vector<std::unique_ptr<Device>> devices, const Limits& limits) {
  CHECK(!devices.empty());
  const auto memory_of = [](const Device& device) {
    return device.info().name.substr(0, device.info().name.find('#'));
  };
  std::map<std::string, int> sharers;
  for (const std::unique_ptr<Device>& device : devices) ++sharers[memory_of(*device)];
  std::list<PoolDevice> pool;
  for (std::unique_ptr<Device>& device : devices) {
    const int64_t share = device->info().memory_free_bytes / sharers[memory_of(*device)];
    pool.emplace_back(std::move(device), pool.size(), share, limits);
  }
  return pool;
}

}  // namespace

PoolDevice::PoolDevice(std::unique_ptr<Device> device, size_t index, int64_t memory_bytes,
                       const Limits& limits)
    : device(std::move(device)),
      index(index),
      memory(memory_bytes),
      weights(WeightBudget(this->device->info(), memory_bytes, limits)),
      quick(*this->device, name(), limits.max_queue),
      bulk(this->device->bulk(), "long operations on " + name(), limits.max_queue),
      results(std::bind_front(&Device::Pin, this->device.get()), PinnedBlocks::kResults) {}

DeviceQueue& PoolDevice::QueueForLoad(int64_t bytes) {
  constexpr int64_t kQuickBytes = 4 << 20;
  // The host copies nothing.
  return IsHost(device->info()) || bytes <= kQuickBytes ? quick : bulk;
}

DeviceQueue& PoolDevice::QueueForGemm(int64_t rows, double multiply_adds) {
  // A few rows take as long as reading the weight, which is what a decode step costs anyway.
  constexpr int64_t kFewRows = 32;
  const double quick_work = IsHost(device->info()) ? 1e9 : 3e11;
  return rows <= kFewRows || multiply_adds <= quick_work ? quick : bulk;
}

bool PoolDevice::IsBrief(double multiply_adds) const {
  return multiply_adds <= (IsHost(device->info()) ? 1e6 : 5e8);
}

DevicePool::DevicePool(std::vector<std::unique_ptr<Device>> devices, const Limits& limits,
                       FaultHandler on_fault)
    : devices_(Enlist(std::move(devices), limits)),
      on_fault_(std::move(on_fault)),
      prober_(std::chrono::seconds(1), [this] {
        for (PoolDevice& member : devices_) {
          const absl::Status health = member.device->CheckHealth();
          if (!health.ok()) Lose(member, health).IgnoreError();
        }
      }) {}

PoolDevice& DevicePool::LeastLoaded(DeviceQueue PoolDevice::* queue) {
  return *std::ranges::min_element(devices_, {}, [&](const PoolDevice& device) {
    return std::pair((device.*queue).depth(), device.depth());
  });
}

absl::Status DevicePool::CheckUsable() const { return is_lost_ ? fault_ : absl::OkStatus(); }

absl::Status DevicePool::Lose(PoolDevice& device, const absl::Status& cause) {
  device.healthy = false;
  std::call_once(first_fault_, [&] {
    fault_ = absl::UnavailableError(absl::StrCat(
        device.name(), " is lost, and the daemon must restart; try again or try another. ",
        cause.message()));
    is_lost_ = true;
    if (on_fault_) on_fault_(fault_);
  });
  return fault_;
}

}  // namespace quantd::engine
