// Which weights are on which devices, and who gets their memory.

#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/engine/catalog.h"
#include "server/engine/device_pool.h"

namespace quantd::engine {

// A weight on one device.
struct Replica {
  // None for the matrix of a single call. A shared copy takes it over from the original.
  std::shared_ptr<const Budget::Reservation> budget;
  std::optional<Budget::Reservation> padding;  // What such a copy takes besides. Only it has this.
  std::optional<Budget::Reservation> memory;
  Quantized outline;  // For planning. Its tensors have no elements.
  std::unique_ptr<ResidentWeight> resident;
};

// Keeps the weights of a call on a device, also after they were deleted or evicted.
struct Lease {
  PoolDevice* device = nullptr;
  absl::InlinedVector<std::shared_ptr<const Replica>, 1> replicas;
};

// Keeps a weight's room for another process that has mapped it, also after it was deleted.
using MappedReplica = std::shared_ptr<const Replica>;

// Places weights, evicts the least recently used of those that can be loaded again, and reserves
// device memory before anything takes it. Thread-safe. It must outlive its leases.
class Residency {
 public:
  struct Need {
    EntryRef entry;
    // May be null if some device that has room for the others holds it.
    std::shared_ptr<const HostCopy> copy;
  };
  struct Demand {
    int64_t least_devices = 1;
    int64_t most_devices = 1;
    bool evictable = true;
    const PoolDevice* device = nullptr;  // If only that one will do.
  };

  Residency(DevicePool& pool, int64_t max_queue);

  // On the least loaded device that holds them all, if there is one.
  std::optional<Lease> Acquire(std::span<const EntryRef> entries);

  // Whether each is absent from the device that holds most of them.
  std::vector<bool> Missing(std::span<const EntryRef> entries) const;

  // Brings distinct weights together on each of some devices, and leases them on the first. It
  // prefers devices that hold them, then those with most room, then those that lose the least
  // recently used weights. Aborted if it needs a `copy` that is null.
  absl::StatusOr<Lease> Place(std::span<const Need> weights, const Demand& demand, Call& call);

  // Loads a matrix for one call.
  absl::StatusOr<Lease> Borrow(PoolDevice& device, const Quantized& matrix, Call& call);

  // The device with that DeviceInfo::sharing_key; one that holds the weight, if several have it.
  PoolDevice* FindDevice(std::string_view sharing_key, const std::string& id) const;
  // Moves a weight into memory that other processes can map, unless it is there already. Aborted if
  // the device does not hold it.
  absl::StatusOr<MappedReplica> Share(PoolDevice& device, const std::string& id, Call& call);

  // Runs `operation`, whose caller has its turn, with `bytes` of the device's memory reserved. It
  // may run twice. Unavailable from it loses the device.
  absl::Status Operate(PoolDevice& device, int64_t bytes, const Call& call,
                       absl::FunctionRef<absl::Status(Budget::Reservation&)> operation);

  void Drop(const std::string& id);
  std::vector<std::string> DevicesOf(const std::string& id) const;
  int64_t evictions() const { return evictions_; }

 private:
  struct Slot {
    std::string id;
    std::shared_ptr<const Replica> replica;
    bool can_be_reloaded;
    uint64_t last_use;
    int holds = 0;
    bool is_dropped = false;  // It is no longer in by_id, and goes with its last hold.

    bool evictable() const { return can_be_reloaded && holds == 0; }
    int64_t bytes() const {
      return static_cast<int64_t>(replica->budget->bytes() +
                                  (replica->padding ? replica->padding->bytes() : 0));
    }
  };
  // What one device offers to new calls. Its budget also counts replicas that are still loading,
  // and those that calls hold after they left the holdings.
  struct Holdings {
    PoolDevice* device;
    std::list<Slot> slots;  // The least recently used first.
    absl::flat_hash_map<std::string, std::list<Slot>::iterator> by_id;
    int64_t bytes = 0;
    int64_t fixed_bytes = 0;  // Of the slots that are not evictable.
  };
  struct Offer;
  struct Admission;
  // Freeing device memory may wait for the device, so it is done after the lock is released.
  using Removed = std::vector<std::shared_ptr<const Replica>>;

  absl::StatusOr<std::vector<Admission>> Admit(std::span<const Need> weights, const Demand& demand,
                                               Call& call);
  static Offer Appraise(Holdings& holdings, std::span<const Need> weights,
                        std::span<const int64_t> sizes);
  static absl::Status NoRoom(std::span<const Offer> offers, std::span<const Need> weights,
                             const Demand& demand);
  std::optional<Admission> TryAdmit(const Offer& offer, std::span<const Need> weights,
                                    Removed& removed);
  absl::StatusOr<std::shared_ptr<const Replica>> Load(PoolDevice& device,
                                                      const WeightTensors& tensors,
                                                      std::optional<Budget::Reservation> budget,
                                                      Call& call);
  absl::StatusOr<std::shared_ptr<const Replica>> CopyToShare(PoolDevice& device,
                                                             const Replica& original, Call& call);
  absl::StatusOr<Budget::Reservation> ReserveMemory(PoolDevice& device, int64_t bytes,
                                                    const Call& call);
  // Evicts weights that no call holds, if they come to `bytes`, or with `or_fewer` all there are.
  bool EvictIdle(PoolDevice& device, int64_t bytes, bool or_fewer);

  std::shared_ptr<const Replica> Touch(Holdings& holdings, std::list<Slot>::iterator slot);
  // Changes a slot, and the sums of its holdings with it.
  static void Update(Holdings& holdings, Slot& slot, int holds,
                     std::shared_ptr<const Replica> replica);
  void EndHold(Holdings& holdings, std::list<Slot>::iterator slot);
  static void Remove(Holdings& holdings, std::list<Slot>::iterator slot, Removed& removed);

  DevicePool& pool_;
  // One admission at a time, so that small weights cannot starve a large one of the room it made.
  TurnQueue admitting_;
  TurnQueue sharing_;  // One move at a time, so that a weight gets one shared copy.
  std::atomic<int64_t> evictions_ = 0;

  mutable std::mutex mutex_;  // Guards what follows.
  std::vector<Holdings> holdings_;
  uint64_t uses_ = 0;
};

}  // namespace quantd::engine
