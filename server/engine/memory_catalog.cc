#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "formats/status.h"
#include "server/engine/catalog.h"

namespace quantd::engine {
namespace {

// How many weights that were made under a condition are remembered after they have gone.
constexpr size_t kMaxReceipts = 1 << 16;

class MemoryCatalog final : public Catalog {
 public:
  using Catalog::Catalog;

  bool is_durable() const override { return false; }

  absl::Status CheckRoom(const std::string& name, Call& /*call*/) override {
    const std::scoped_lock lock(mutex_);
    return CheckRoomLocked(name);
  }

  absl::StatusOr<WeightLedger::Room> MeasureRoom(Call& /*call*/) override {
    return WeightLedger::Room{free_count(), free_host_bytes(), "--max-weight-bytes"};
  }

  absl::StatusOr<EntryRef> Add(const std::shared_ptr<Entry>& entry,
                               std::shared_ptr<const HostCopy> copy, Call& call) override {
    // A caller who has gone would never learn the id, and must not retire the name's holder.
    ABSL_RETURN_IF_ERROR(call.CheckWanted());
    entry->kept = std::move(copy);
    const WeightInfo& info = entry->info;
    std::unique_lock lock(mutex_);
    if (EntryRef earlier = Lookup(by_request_id_, info.request_id)) return earlier;
    const EntryRef retired = Lookup(by_name_, info.name);
    if (const std::string holder = retired ? retired->info.id : "";
        info.replaces && *info.replaces != holder) {
      const auto receipt = receipts_.find(info.request_id);
      if (receipt == receipts_.end()) return OtherHolder(info, holder);
      WeightInfo earlier = info;
      earlier.id = receipt->second;
      return std::make_shared<const Entry>(std::move(earlier));
    }
    ABSL_RETURN_IF_ERROR(CheckRoomLocked(info.name));
    if (retired) EraseLocked(retired->info);
    by_id_.emplace(info.id, entry);
    if (!info.name.empty()) by_name_.emplace(info.name, entry);
    if (!info.request_id.empty()) by_request_id_.emplace(info.request_id, entry);
    lock.unlock();
    Retire(retired);
    call.run().change = WeightChange::Creation(info, retired ? retired->info.id : "");
    return entry;
  }

  absl::Status Delete(WeightKey key, Call& call) override {
    std::unique_lock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(const EntryRef entry, FindLocked(key));
    EraseLocked(entry->info);
    lock.unlock();
    Retire(entry);
    call.run().change = {WeightChange::Kind::kDeleted, entry->info.id, entry->info.name};
    return absl::OkStatus();
  }

  absl::StatusOr<EntryRef> Find(WeightKey key, Call& /*call*/) override {
    const std::scoped_lock lock(mutex_);
    return FindLocked(key);
  }

  absl::StatusOr<std::optional<WeightInfo>> FindRequest(const std::string& request_id,
                                                        Call& /*call*/) override {
    const std::scoped_lock lock(mutex_);
    if (const EntryRef entry = Lookup(by_request_id_, request_id)) return entry->info;
    return std::nullopt;
  }

  absl::StatusOr<std::vector<WeightInfo>> ListAfter(const std::string& id, size_t limit,
                                                    bool /*continues*/, Call& /*call*/) override {
    std::vector<WeightInfo> page;
    const std::scoped_lock lock(mutex_);
    for (auto next = by_id_.upper_bound(id); next != by_id_.end() && page.size() < limit; ++next) {
      page.push_back(next->second->info);
    }
    return page;
  }

  absl::StatusOr<std::shared_ptr<const HostCopy>> Read(const Entry& entry) override {
    return entry.kept;
  }

  int64_t count() const override {
    const std::scoped_lock lock(mutex_);
    return std::ssize(by_id_);
  }

 private:
  using Index = std::map<std::string, EntryRef, std::less<>>;

  static EntryRef Lookup(const Index& index, std::string_view key) {
    const auto found = index.find(key);
    return found == index.end() ? nullptr : found->second;
  }

  absl::Status CheckRoomLocked(const std::string& name) const {
    return by_name_.contains(name) ? absl::OkStatus() : CheckCount(std::ssize(by_id_));
  }

  absl::StatusOr<EntryRef> FindLocked(WeightKey key) const {
    EntryRef entry = Lookup(key.kind == WeightKey::Kind::kId ? by_id_ : by_name_, key.text);
    if (entry == nullptr) return NoSuchWeight(key);
    return entry;
  }

  void EraseLocked(const WeightInfo& info) {
    ledger().Remove(info.id);
    by_id_.erase(info.id);
    by_name_.erase(info.name);
    by_request_id_.erase(info.request_id);
    // A retry of its create must not be refused, or the caller would make the same change again.
    if (!info.replaces || info.request_id.empty()) return;
    const auto [receipt, is_new] = receipts_.insert_or_assign(info.request_id, info.id);
    if (is_new) receipt_order_.push_back(receipt);
    if (receipts_.size() <= kMaxReceipts) return;
    receipts_.erase(receipt_order_.front());
    receipt_order_.pop_front();
  }

  mutable std::mutex mutex_;  // Guards what follows.
  Index by_id_;
  Index by_name_;
  Index by_request_id_;
  using Receipts = std::map<std::string, std::string>;  // Ids by request id.
  Receipts receipts_;
  std::deque<Receipts::iterator> receipt_order_;  // The oldest first.
};

}  // namespace

std::unique_ptr<Catalog> MakeMemoryCatalog(const Limits& limits, Catalog::GoneHandler on_gone) {
  return std::make_unique<MemoryCatalog>(limits, std::move(on_gone));
}

}  // namespace quantd::engine
