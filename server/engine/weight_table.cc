#include "server/engine/weight_table.h"

#include "formats/status.h"

namespace quantd::engine {

// Here and in Delete, the lease of an erased weight outlives the lock: freeing device memory may
// wait for the device.
WeightLease WeightTable::Insert(WeightLease weight) {
  WeightLease retired;
  const std::scoped_lock lock(mutex_);
  if (!weight->request_id.empty()) {
    const auto [entry, is_new] = by_request_id_.try_emplace(weight->request_id, weight);
    if (!is_new) return entry->second;
  }
  if (!weight->name.empty()) {
    retired = FindLocked({WeightKey::Kind::kName, weight->name}).value_or(nullptr);
    if (retired) EraseLocked(*retired);
    by_name_.emplace(weight->name, weight);
  }
  by_id_.emplace(weight->id, weight);
  bytes_ += weight->size_bytes();
  return weight;
}

absl::Status WeightTable::Delete(WeightKey key) {
  WeightLease deleted;
  const std::scoped_lock lock(mutex_);
  ABSL_ASSIGN_OR_RETURN(deleted, FindLocked(key));
  EraseLocked(*deleted);
  return absl::OkStatus();
}

absl::StatusOr<WeightLease> WeightTable::Find(WeightKey key) const {
  const std::scoped_lock lock(mutex_);
  return FindLocked(key);
}

WeightLease WeightTable::FindByRequestId(std::string_view request_id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = by_request_id_.find(request_id);
  return found == by_request_id_.end() ? nullptr : found->second;
}

std::vector<WeightLease> WeightTable::ListAfter(std::string_view id, size_t limit) const {
  std::vector<WeightLease> page;
  const std::scoped_lock lock(mutex_);
  for (auto next = by_id_.upper_bound(id); next != by_id_.end() && page.size() < limit; ++next) {
    page.push_back(next->second);
  }
  return page;
}

WeightTable::Totals WeightTable::totals() const {
  const std::scoped_lock lock(mutex_);
  return {std::ssize(by_id_), bytes_};
}

absl::StatusOr<WeightLease> WeightTable::FindLocked(WeightKey key) const {
  const bool by_id = key.kind == WeightKey::Kind::kId;
  const Index& index = by_id ? by_id_ : by_name_;
  if (const auto found = index.find(key.text); found != index.end()) return found->second;
  return absl::NotFoundError(
      absl::StrCat(by_id ? "weight.id is " : "weight.name is ", Quoted(key.text),
                   ", which no weight has; create it, or see ListWeights for those that exist"));
}

void WeightTable::EraseLocked(const Weight& weight) {
  by_id_.erase(weight.id);
  by_name_.erase(weight.name);
  by_request_id_.erase(weight.request_id);
  bytes_ -= weight.size_bytes();
}

}  // namespace quantd::engine
