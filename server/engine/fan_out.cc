#include "server/engine/fan_out.h"

#include <algorithm>
#include <future>
#include <list>
#include <mutex>
#include <system_error>
#include <vector>

#include "formats/status.h"
#include "server/engine/batcher.h"

namespace quantd::engine {
namespace {

// The first failure of any part.
class FirstFailure {
 public:
  absl::Status Update(const absl::Status& status) {
    const std::scoped_lock lock(mutex_);
    status_.Update(status);
    return status_;
  }

 private:
  std::mutex mutex_;
  absl::Status status_;
};

// What one device does for a call.
class DeviceShare final : public Call {
 public:
  // `caller` is null unless this runs on its thread.
  DeviceShare(const PoolDevice* device, const Tenant* tenant, const Call* caller,
              FirstFailure& failure)
      : Call(tenant), device_(device), caller_(caller), failure_(failure) {}

  absl::Status CheckWanted() const override {
    return failure_.Update(caller_ != nullptr ? caller_->CheckWanted() : absl::OkStatus());
  }

  void Run(std::span<const Lease> leases, absl::FunctionRef<absl::Status(size_t, Call&)> work) {
    const Clock::time_point start = Clock::now();
    absl::Status status;
    for (size_t i = 0; i < leases.size() && status.ok(); ++i) {
      if (leases[i].device != device_) continue;
      status = CheckWanted();
      if (status.ok()) status = failure_.Update(work(i, *this));
    }
    seconds_ = SecondsSince(start);
  }

  const PoolDevice* device() const { return device_; }
  double seconds() const { return seconds_; }

 private:
  const PoolDevice* device_;
  const Call* caller_;
  FirstFailure& failure_;
  double seconds_ = 0;
};

}  // namespace

absl::Status FanOut(std::span<const Lease> leases, Call& call,
                    absl::FunctionRef<absl::Status(size_t, Call&)> work) {
  FirstFailure failure;
  std::list<DeviceShare> shares;
  for (const Lease& lease : leases) {
    if (std::ranges::count(shares, lease.device, &DeviceShare::device) > 0) continue;
    shares.emplace_back(lease.device, call.tenant(), shares.empty() ? &call : nullptr, failure);
  }
  std::vector<std::future<void>> others;
  try {
    for (auto share = std::next(shares.begin()); share != shares.end(); ++share) {
      others.push_back(std::async(std::launch::async, [=] { share->Run(leases, work); }));
    }
  } catch (const std::system_error& error) {
    failure
        .Update(absl::ResourceExhaustedError(
            absl::StrCat("no thread could be started (", error.what(), "); try again later")))
        .IgnoreError();
  }
  shares.front().Run(leases, work);
  for (std::future<void>& other : others) {
    while (other.wait_for(kGiveUpPoll) != std::future_status::ready) {
      shares.front().CheckWanted().IgnoreError();
    }
    other.get();
  }

  const RunInfo& slowest = std::ranges::max_element(shares, {}, &DeviceShare::seconds)->run();
  RunInfo& run = call.run();
  run.device = slowest.device;
  run.queue_seconds += slowest.queue_seconds;
  run.batch_calls = slowest.batch_calls;
  Add(slowest.trace, run.trace);
  return failure.Update(absl::OkStatus());
}

}  // namespace quantd::engine
