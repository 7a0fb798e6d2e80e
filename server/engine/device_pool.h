// The devices, their queues and budgets, and whether they still work.

#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "devices/device.h"
#include "server/engine/budget.h"
#include "server/engine/limits.h"
#include "server/engine/periodic.h"
#include "server/engine/pinned_blocks.h"
#include "server/engine/turn_queue.h"

namespace quantd::engine {

// One of a device's two streams of work, and the calls that wait for it.
struct DeviceQueue : TurnQueue {
  DeviceQueue(Device& handle, std::string name, int64_t max_waiting)
      : TurnQueue(std::move(name), max_waiting), handle(handle) {}

  Device& handle;
  std::vector<std::byte> merged_rows;  // Belongs to whoever has the turn.
};

struct PoolDevice {
  PoolDevice(std::unique_ptr<Device> device, size_t index, int64_t memory_bytes,
             const Limits& limits);

  const std::string& name() const { return device->info().name; }
  int depth() const { return quick.depth() + bulk.depth(); }

  // Work of about a millisecond or more goes to `bulk`, so that it holds up no small Gemm.
  DeviceQueue& QueueForLoad(int64_t bytes);
  DeviceQueue& QueueForGemm(int64_t rows, double multiply_adds);
  // True for a Gemm that takes about as long as waking a thread, or a few times that.
  bool IsBrief(double multiply_adds) const;

  const std::unique_ptr<Device> device;
  const size_t index;  // In the pool.
  Budget memory;       // Weights and the scratch of running operations.
  Budget weights;      // The part of that which weights may take.
  DeviceQueue quick;
  DeviceQueue bulk;  // Takes every Quantize and Dequantize.
  PinnedBlocks results;
  std::atomic<int64_t> scratch_bytes = 0;  // What running operations will give back to `memory`.
  std::atomic<bool> healthy = true;
};

// Thread-safe. It asks each device for its health every second.
class DevicePool {
 public:
  using FaultHandler = std::function<void(const absl::Status&)>;

  // There must be at least one device. `on_fault` may be null.
  DevicePool(std::vector<std::unique_ptr<Device>> devices, const Limits& limits,
             FaultHandler on_fault);

  // For a call that needs no weight: the device with the fewest calls in that queue.
  PoolDevice& LeastLoaded(DeviceQueue PoolDevice::* queue);

  // Unavailable once any device is lost: CUDA does not promise that the others still work.
  absl::Status CheckUsable() const;
  // Records the loss of `device`, and returns what callers are told from now on.
  absl::Status Lose(PoolDevice& device, const absl::Status& cause);

  std::list<PoolDevice>& devices() { return devices_; }
  const std::list<PoolDevice>& devices() const { return devices_; }

 private:
  std::list<PoolDevice> devices_;
  const FaultHandler on_fault_;
  std::once_flag first_fault_;
  absl::Status fault_;  // Written once, before is_lost_.
  std::atomic<bool> is_lost_ = false;
  Periodic prober_;
};

}  // namespace quantd::engine
