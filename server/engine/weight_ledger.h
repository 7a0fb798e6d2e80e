#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/engine/call.h"
#include "server/engine/weight.h"

namespace quantd::engine {

// What the weights of each tenant take, from the start of their creation until they go.
// Thread-safe.
class WeightLedger {
 public:
  // What the daemon has free for weights.
  struct Room {
    int64_t weights = 0;
    int64_t bytes = 0;
    std::string_view bytes_flag;          // The one that gives more of them.
    std::optional<int64_t> device_bytes;  // Only where weights are never evicted.
  };

  // Refuses a new weight that would take `tenant` past its limit or its fair share. One of its own
  // that `weight` replaces does not count.
  absl::Status Check(const Tenant& tenant, const WeightInfo& weight, const Room& room) const;
  // The same, and counts the weight. Settle or Remove must follow.
  absl::Status Reserve(const Tenant& tenant, const WeightInfo& weight, const Room& room);
  // The weight is live, with this size. Nothing happens if it has been removed meanwhile.
  void Settle(const WeightInfo& weight);
  // An unknown id is ignored.
  void Remove(std::string_view id);

  // Takes up what others did to a store, whose files had the sorted `ids` at `listed_at` or later.
  // `describe` is asked only about unknown ones, and gives nothing for one that is not live.
  void Sync(std::span<const std::string> ids, Clock::time_point listed_at,
            absl::FunctionRef<std::optional<WeightInfo>(const std::string& id)> describe);

  WeightUsage UsageOf(std::string_view owner) const;
  // False as long as nobody has asked about a tenant, so that there is no need to sync.
  bool is_in_use() const { return is_in_use_; }

 private:
  static constexpr Clock::time_point kUnsettled = Clock::time_point::max();

  struct Item {
    std::string owner;
    std::string name;
    WeightUsage usage;
    Clock::time_point settled_at;
  };
  struct Account {
    WeightUsage usage;
    absl::flat_hash_map<std::string, std::string> id_by_name;  // Of settled weights.
  };

  absl::Status CheckLocked(const Tenant& tenant, const WeightInfo& weight, const Room& room) const;
  void AddLocked(const WeightInfo& weight, Clock::time_point settled_at);
  bool RemoveLocked(std::string_view id);

  mutable std::atomic<bool> is_in_use_ = false;
  mutable std::mutex mutex_;                            // Guards what follows.
  absl::flat_hash_map<std::string, Item> items_;        // By id.
  absl::flat_hash_map<std::string, Account> accounts_;  // By owner.
  WeightUsage unsettled_;
};

}  // namespace quantd::engine
