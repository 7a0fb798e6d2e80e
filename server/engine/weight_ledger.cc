#include "server/engine/weight_ledger.h"

#include <algorithm>
#include <vector>

#include "formats/byte_text.h"
#include "formats/status.h"

namespace quantd::engine {
namespace {

WeightUsage UsageOfOne(const WeightInfo& weight) {
  return {1, weight.size_bytes, weight.size_bytes * weight.replicas};
}

void AddUsage(WeightUsage& total, const WeightUsage& part, int sign) {
  total.weights += sign * part.weights;
  total.bytes += sign * part.bytes;
  total.device_bytes += sign * part.device_bytes;
}

}  // namespace

absl::Status WeightLedger::Check(const Tenant& tenant, const WeightInfo& weight,
                                 const Room& room) const {
  const std::scoped_lock lock(mutex_);
  return CheckLocked(tenant, weight, room);
}

absl::Status WeightLedger::CheckLocked(const Tenant& tenant, const WeightInfo& weight,
                                       const Room& room) const {
  is_in_use_ = true;
  WeightUsage own;
  WeightUsage growth = UsageOfOne(weight);
  if (const auto account = accounts_.find(tenant.owner); account != accounts_.end()) {
    own = account->second.usage;
    const auto& id_by_name = account->second.id_by_name;
    if (const auto replaced = id_by_name.find(weight.name); replaced != id_by_name.end()) {
      AddUsage(growth, items_.at(replaced->second).usage, -1);
    }
  }
  // `room` may not show the creates that are under way.
  if (const int64_t most = FairCount(own.weights, room.weights - unsettled_.weights);
      growth.weights > 0 && own.weights >= most) {
    return tenant.OverShare(absl::StrCat("may have ", most, " weights"), "delete one",
                            "--max-weights");
  }
  const auto excess = [](int64_t bytes, std::string_view where, int64_t most) {
    return absl::StrCat("would have ", ByteText(bytes), " of weights", where, ", but may have ",
                        ByteText(most));
  };
  const int64_t bytes = own.bytes + growth.bytes;
  if (const std::optional<int64_t> most = tenant.max_weight_bytes) {
    if (growth.bytes <= 0 || bytes <= *most) return absl::OkStatus();
    return tenant.OverLimit(excess(bytes, "", *most), "delete a weight", "max-weight-bytes");
  }
  constexpr std::string_view kRemedy = "delete a weight, give its token a max-weight-bytes";
  if (const int64_t most = FairShare(own.bytes, room.bytes - unsettled_.bytes);
      growth.bytes > 0 && bytes > most) {
    return tenant.OverShare(excess(bytes, "", most), kRemedy, room.bytes_flag);
  }
  if (!room.device_bytes || growth.device_bytes <= 0) return absl::OkStatus();
  const int64_t device_bytes = own.device_bytes + growth.device_bytes;
  const int64_t most = FairShare(own.device_bytes, *room.device_bytes - unsettled_.device_bytes);
  if (device_bytes <= most) return absl::OkStatus();
  return tenant.OverShare(excess(device_bytes, " on devices", most), kRemedy, "--device-budget");
}

absl::Status WeightLedger::Reserve(const Tenant& tenant, const WeightInfo& weight,
                                   const Room& room) {
  const std::scoped_lock lock(mutex_);
  ABSL_RETURN_IF_ERROR(CheckLocked(tenant, weight, room));
  AddLocked(weight, kUnsettled);
  return absl::OkStatus();
}

void WeightLedger::Settle(const WeightInfo& weight) {
  const std::scoped_lock lock(mutex_);
  if (RemoveLocked(weight.id)) AddLocked(weight, Clock::now());
}

void WeightLedger::Remove(std::string_view id) {
  const std::scoped_lock lock(mutex_);
  RemoveLocked(id);
}

void WeightLedger::Sync(
    std::span<const std::string> ids, Clock::time_point listed_at,
    absl::FunctionRef<std::optional<WeightInfo>(const std::string& id)> describe) {
  std::vector<std::string> gone;
  std::vector<std::string> unknown;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, item] : items_) {
      if (item.settled_at < listed_at && !std::ranges::binary_search(ids, id)) gone.push_back(id);
    }
    for (const std::string& id : gone) RemoveLocked(id);
    for (const std::string& id : ids) {
      if (!items_.contains(id)) unknown.push_back(id);
    }
  }
  for (const std::string& id : unknown) {
    const std::optional<WeightInfo> weight = describe(id);
    const std::scoped_lock lock(mutex_);
    if (weight && !items_.contains(id)) AddLocked(*weight, Clock::now());
  }
}

WeightUsage WeightLedger::UsageOf(std::string_view owner) const {
  is_in_use_ = true;
  const std::scoped_lock lock(mutex_);
  const auto account = accounts_.find(owner);
  return account == accounts_.end() ? WeightUsage{} : account->second.usage;
}

void WeightLedger::AddLocked(const WeightInfo& weight, Clock::time_point settled_at) {
  const WeightUsage usage = UsageOfOne(weight);
  items_[weight.id] = {weight.owner, weight.name, usage, settled_at};
  Account& account = accounts_[weight.owner];
  AddUsage(account.usage, usage, 1);
  if (settled_at == kUnsettled) {
    AddUsage(unsettled_, usage, 1);
  } else if (!weight.name.empty()) {
    account.id_by_name[weight.name] = weight.id;
  }
}

bool WeightLedger::RemoveLocked(std::string_view id) {
  const auto node = items_.extract(id);
  if (node.empty()) return false;
  const Item& item = node.mapped();
  Account& account = accounts_[item.owner];
  AddUsage(account.usage, item.usage, -1);
  if (item.settled_at == kUnsettled) AddUsage(unsettled_, item.usage, -1);
  const auto named = account.id_by_name.find(item.name);
  if (named != account.id_by_name.end() && named->second == node.key()) {
    account.id_by_name.erase(named);
  }
  return true;
}

}  // namespace quantd::engine
