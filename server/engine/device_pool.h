// The devices, and whose turn it is on each.

#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <type_traits>
#include <vector>

#include "formats/status.h"
#include "kernels/device.h"
#include "server/engine/call.h"

namespace quantd::engine {

// A device that runs one call at a time, in order of arrival. It has no thread of its own: each
// call runs on the thread that brought it, so an idle device costs no hand-over. Thread-safe.
class DeviceQueue {
 public:
  explicit DeviceQueue(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  // Waits for the turn of `call`, and returns work(device, trace), a Status or StatusOr. A call
  // whose caller gives up leaves the queue and never runs.
  template <typename Work>
  std::invoke_result_t<Work, Device&, Trace&> Run(Call& call, const Work& work) {
    const Ticket ticket(*this);
    ABSL_RETURN_IF_ERROR(ticket.AwaitTurn(call));
    return work(*device_, call.run().trace);
  }

  const Device& device() const { return *device_; }
  // The calls that are running or waiting.
  int depth() const { return depth_; }

 private:
  // A place in the line. Whoever is first owns the device.
  class Ticket {
   public:
    explicit Ticket(DeviceQueue& queue);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    absl::Status AwaitTurn(Call& call) const;

   private:
    DeviceQueue& queue_;
    std::list<std::condition_variable>::iterator place_;
  };

  const std::unique_ptr<Device> device_;
  std::mutex mutex_;
  std::list<std::condition_variable> line_;  // Guarded by mutex_.
  std::atomic<int> depth_ = 0;
};

// Chooses among devices. Thread-safe.
class DevicePool {
 public:
  // There must be at least one.
  explicit DevicePool(std::vector<std::unique_ptr<Device>> devices);

  // For a call that needs no weight: the device with the shortest queue.
  DeviceQueue& LeastLoaded();
  // For a new weight: the device with the most free memory.
  DeviceQueue& Roomiest();

  const std::list<DeviceQueue>& queues() const { return queues_; }

 private:
  std::list<DeviceQueue> queues_;
};

}  // namespace quantd::engine
