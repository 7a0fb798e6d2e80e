#include <algorithm>
#include <mutex>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "formats/status.h"
#include "server/engine/background_tasks.h"
#include "server/engine/catalog.h"
#include "server/engine/periodic.h"
#include "server/engine/store_sweeper.h"
#include "server/engine/turn_queue.h"
#include "server/store/store.h"

namespace quantd::engine {
namespace {

using std::chrono::seconds;

constexpr int kLookupThreads = 4;
constexpr int kWriters = 4;
// A weight that is known stays in service if the store takes longer than this to confirm it.
constexpr seconds kConfirmPatience(2);
// How often the store's files are listed, to count them and to drop unused weights that have gone.
constexpr seconds kSurveyInterval(30);
// Other daemons change the number of files too. Each create or delete pays for counting this many,
// so a small store is counted every time, and a large one costs no more.
constexpr int64_t kFilesCountedPerChange = 32;

class StoreCatalog final : public Catalog {
 public:
  StoreCatalog(store::Store store, Clock::duration refresh, const Limits& limits,
               GoneHandler on_gone)
      : Catalog(limits, std::move(on_gone)),
        store_(std::move(store)),
        refresh_(refresh),
        writing_("writing to the store", limits.max_queue, kWriters),
        lookups_("the store", kLookupThreads, limits.max_queue),
        refresher_(
            std::clamp<Clock::duration>(refresh / 4, std::chrono::milliseconds(25), seconds(1)),
            [this] { RefreshAhead(); }),
        surveyor_(kSurveyInterval, [this] { Survey(); }),
        sweeper_(store_, errors_) {
    Recount();
  }

  bool is_durable() const override { return true; }

  // Daemons that create at the same time may each exceed the limit by 1/32.
  absl::Status CheckRoom(const std::string& name, Call& call) override {
    if (CheckCount(count_).ok()) return absl::OkStatus();
    const auto replaces = [this, name](Call&) -> absl::StatusOr<bool> {
      ABSL_ASSIGN_OR_RETURN(const auto holder, Noted(store_.HolderOfName(name)));
      if (holder) return true;
      // Another daemon may have made room.
      AddToCount(0);
      if (Clock::now() > counted_at_.load() + refresh_) Recount();
      return false;
    };
    ABSL_ASSIGN_OR_RETURN(const bool is_replacement, lookups_.Run<bool>({}, call, replaces));
    return is_replacement ? absl::OkStatus() : CheckCount(count_);
  }

  absl::StatusOr<WeightLedger::Room> MeasureRoom(Call& call) override {
    const auto measure = [this](Call&) -> absl::StatusOr<int64_t> {
      if (const Clock::time_point now = Clock::now(); now >= ledger_synced_at_.load() + refresh_) {
        ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> ids, Noted(store_.Ids()));
        SyncLedger(ids, now);
      }
      return Noted(store_.FreeBytes());
    };
    ABSL_ASSIGN_OR_RETURN(const int64_t bytes, lookups_.Run<int64_t>({"the room"}, call, measure));
    return WeightLedger::Room{free_count(), bytes, "room in --store"};
  }

  // Writes stay on the caller's thread, so that the reply says what happened. A store that hangs
  // holds kWriters threads, and the calls behind them leave at their deadlines.
  absl::StatusOr<EntryRef> Add(const std::shared_ptr<Entry>& entry,
                               std::shared_ptr<const HostCopy> copy, Call& call) override {
    TurnQueue::Ticket turn(writing_);
    ABSL_RETURN_IF_ERROR(turn.Await(call));
    const auto check_wanted = [&] { return call.CheckWanted(); };
    const WeightInfo& info = entry->info;
    ABSL_ASSIGN_OR_RETURN(store::Store::PutOutcome put,
                          Noted(store_.Put(info, copy->tensors, check_wanted)));
    // Also after a refusal or a repeat, which may have come from another daemon's change.
    const Clock::time_point as_of = NoteChange({WeightKey::Kind::kName, info.name});
    if (!put.weight) return OtherHolder(info, put.holder);
    if (put.weight->id != info.id) return std::make_shared<const Entry>(*std::move(put.weight));
    call.run().change = WeightChange::Creation(info, put.holder);
    Forget(put.holder);
    AddToCount(put.holder.empty() ? 1 : 0);
    // Another writer may have replaced it already.
    if (Noted(store_.IsLive(info)).value_or(true)) return Learn(entry, as_of);
    ledger().Remove(info.id);
    Retire(entry);
    return entry;
  }

  absl::Status Delete(WeightKey key, Call& call) override {
    TurnQueue::Ticket turn(writing_);
    ABSL_RETURN_IF_ERROR(turn.Await(call));
    const EntryRef known = Cached(key).entry;
    const std::string name = key.kind == WeightKey::Kind::kName ? std::string(key.text)
                             : known != nullptr                 ? known->info.name
                                                                : NameInStore(key.text);
    const auto remove = [&]() -> absl::StatusOr<std::optional<std::string>> {
      if (key.kind == WeightKey::Kind::kName) return store_.RemoveName(key.text);
      ABSL_ASSIGN_OR_RETURN(const bool was_live, store_.Remove(key.text));
      return was_live ? std::optional<std::string>(key.text) : std::nullopt;
    };
    const absl::StatusOr<std::optional<std::string>> removed = Noted(remove());
    NoteChange(key);
    if (const std::optional<std::string> id = removed.value_or(std::nullopt)) {
      // Without asking the store, which may fail now.
      Forget(*id);
      if (known != nullptr) Forget(known->info.id);
      AddToCount(-1);
      call.run().change = {WeightChange::Kind::kDeleted, *id, name};
      return absl::OkStatus();
    }
    if (known != nullptr) Confirm(known);
    return removed.ok() ? NoSuchWeight(key) : removed.status();
  }

  absl::StatusOr<EntryRef> Find(WeightKey key, Call& call) override {
    if (const Known known = Cached(key); known.entry) {
      if (!known.doubted && Clock::now() < known.as_of + refresh_) return known.entry;
      const auto confirm = [this, entry = known.entry](Call&) -> absl::StatusOr<bool> {
        Confirm(entry);
        return true;
      };
      // After a change of our own, a lookup that began earlier may return a stale answer.
      const BackgroundTasks::Options options =
          known.doubted ? BackgroundTasks::Options{}
                        : BackgroundTasks::Options{known.entry->info.id, kConfirmPatience};
      const absl::Status asked = lookups_.Run<bool>(options, call, confirm).status();
      ABSL_RETURN_IF_ERROR(known.doubted ? asked : call.CheckWanted());
      if (!known.entry->gone) return known.entry;
    }
    return lookups_.Run<EntryRef>({}, call,
                                  [this, kind = key.kind, text = std::string(key.text)](Call&) {
                                    return Fetch({kind, text});
                                  });
  }

  absl::StatusOr<std::optional<WeightInfo>> FindRequest(const std::string& request_id,
                                                        Call& call) override {
    return lookups_.Run<std::optional<WeightInfo>>(
        {}, call, [this, request_id](Call&) { return Noted(store_.FindRequest(request_id)); });
  }

  absl::StatusOr<std::vector<WeightInfo>> ListAfter(const std::string& id, size_t limit,
                                                    bool continues, Call& call) override {
    const auto list = [=, this](Call&) -> absl::StatusOr<std::vector<WeightInfo>> {
      ABSL_ASSIGN_OR_RETURN(const auto index, IndexOfStore(/*may_be_old=*/continues));
      return Noted(
          store_.ListAfter(*index, id, limit, [this](const absl::Status& fault) { Note(fault); }));
    };
    return lookups_.Run<std::vector<WeightInfo>>({}, call, list);
  }

  absl::StatusOr<std::shared_ptr<const HostCopy>> Read(const Entry& entry) override {
    ABSL_ASSIGN_OR_RETURN(Budget::Reservation share, ReserveHost(entry.info.size_bytes));
    absl::StatusOr<WeightTensors> tensors = Noted(store_.Read(entry.info));
    if (absl::IsNotFound(tensors.status())) Forget(entry.info.id);
    ABSL_RETURN_IF_ERROR(tensors.status());
    return std::make_shared<const HostCopy>(std::move(share), *std::move(tensors));
  }

  int64_t count() const override { return count_; }
  int64_t store_errors() const override { return errors_; }

 private:
  struct Known {
    EntryRef entry;
    Clock::time_point as_of;  // It was live at some moment since.
    bool doubted = false;     // A change of our own may have retired it.
    bool used = false;        // Since as_of.
  };

  // Counts and logs what the operator must hear of.
  void Note(const absl::Status& status) {
    if (!status.ok() && !absl::IsNotFound(status) && !absl::IsCancelled(status) &&
        !absl::IsDeadlineExceeded(status)) {
      ++errors_;
      LOG_EVERY_N_SEC(WARNING, 1) << status.message();
    }
  }

  template <typename Result>
  Result Noted(Result result) {
    Note(result.status());
    return result;
  }

  // Empty if the weight has none, or cannot be read.
  std::string NameInStore(std::string_view id) const {
    const std::optional<WeightInfo> info = store_.Describe(id).value_or(std::nullopt);
    return info ? info->name : "";
  }

  // A file that cannot be read counts against nobody.
  void SyncLedger(std::span<const std::string> ids, Clock::time_point listed_at) {
    ledger().Sync(ids, listed_at, [&](const std::string& id) {
      return store_.Describe(id).value_or(std::nullopt);
    });
    ledger_synced_at_ = listed_at;
  }

  Known* FindLocked(WeightKey key) {
    std::string_view id = key.text;
    if (key.kind == WeightKey::Kind::kName) {
      const auto named = id_by_name_.find(key.text);
      if (named == id_by_name_.end()) return nullptr;
      id = named->second;
    }
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? nullptr : &found->second;
  }

  EntryRef EraseLocked(std::string_view id) {
    auto node = by_id_.extract(id);
    if (node.empty()) return nullptr;
    id_by_name_.erase(node.mapped().entry->info.name);
    // At once, so that whoever holds the entry and finds it not gone may rely on it.
    node.mapped().entry->gone = true;
    return node.mapped().entry;
  }

  // With a null entry if there is none.
  Known Cached(WeightKey key) {
    const std::scoped_lock lock(mutex_);
    Known* known = FindLocked(key);
    if (known == nullptr) return {};
    if (!std::exchange(known->used, true)) used_ids_.insert(known->entry->info.id);
    return *known;
  }

  void Forget(std::string_view id) {
    ledger().Remove(id);
    std::unique_lock lock(mutex_);
    const EntryRef entry = EraseLocked(id);
    lock.unlock();
    Retire(entry);
  }

  // After we changed what `key` means. Returns the time from which lookups reflect that.
  Clock::time_point NoteChange(WeightKey key) {
    const std::scoped_lock lock(mutex_);
    if (Known* known = FindLocked(key)) known->doubted = true;
    return last_change_ = Clock::now();
  }

  // Records that a lookup which began at `as_of` found `entry` live. Lookups finish in any order.
  EntryRef Learn(const EntryRef& entry, Clock::time_point as_of) {
    const WeightInfo& info = entry->info;
    std::unique_lock lock(mutex_);
    const bool doubted = as_of < last_change_;
    if (Known* known = FindLocked({WeightKey::Kind::kId, info.id})) {
      if (as_of > known->as_of) *known = {known->entry, as_of, doubted && known->doubted};
      return known->entry;
    }
    if (entry->gone) return entry;
    EntryRef loser;
    Known* rival = FindLocked({WeightKey::Kind::kName, info.name});
    if (rival != nullptr && rival->as_of > as_of) {
      // It may still be the rival that was replaced, if this lookup was slow.
      rival->doubted = true;
      loser = entry;
    } else {
      if (rival != nullptr) loser = EraseLocked(EntryRef(rival->entry)->info.id);
      by_id_[info.id] = {entry, as_of, doubted};
      if (!info.name.empty()) id_by_name_[info.name] = info.id;
    }
    lock.unlock();
    Retire(loser);
    return entry;
  }

  // A failed lookup does not show that the weight is gone, so it stays in service.
  void Confirm(const EntryRef& entry) {
    const Clock::time_point as_of = Clock::now();
    if (Noted(store_.IsLive(entry->info)).value_or(true)) {
      Learn(entry, as_of);
    } else {
      Forget(entry->info.id);
    }
  }

  absl::StatusOr<EntryRef> Fetch(WeightKey key) {
    const bool by_name = key.kind == WeightKey::Kind::kName;
    // A name's holder may be replaced before its file is read.
    for (std::optional<std::string> tried;;) {
      const Clock::time_point as_of = Clock::now();
      std::optional<std::string> id(key.text);
      if (by_name) {
        ABSL_ASSIGN_OR_RETURN(id, Noted(store_.HolderOfName(key.text)));
      }
      if (!id || id == tried) return NoSuchWeight(key);
      ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> info, Noted(store_.Describe(*id)));
      if (info) return Learn(std::make_shared<const Entry>(*std::move(info)), as_of);
      tried = id;
    }
  }

  // Confirms the weights in use before they go stale, so that their calls never wait for that.
  void RefreshAhead() {
    std::vector<EntryRef> due;
    const Clock::time_point now = Clock::now();
    {
      const std::scoped_lock lock(mutex_);
      absl::erase_if(used_ids_, [&](const std::string& id) {
        const Known* known = FindLocked({WeightKey::Kind::kId, id});
        if (known == nullptr || !known->used) return true;
        if (now - known->as_of > refresh_ / 2) due.push_back(known->entry);
        return false;
      });
    }
    for (const EntryRef& entry : due) Confirm(entry);
  }

  // The pages of one list share an index, or each would read the whole directory.
  absl::StatusOr<std::shared_ptr<const store::Store::Index>> IndexOfStore(bool may_be_old) {
    std::unique_lock lock(indexing_);
    if (may_be_old && index_ != nullptr) return index_;
    lock.unlock();
    const Clock::time_point start = Clock::now();
    ABSL_ASSIGN_OR_RETURN(store::Store::Index entries, Noted(store_.ReadIndex()));
    auto index = std::make_shared<const store::Store::Index>(std::move(entries));
    lock.lock();
    if (start > indexed_at_) std::tie(index_, indexed_at_) = std::pair(index, start);
    return index;
  }

  void Survey() {
    {
      const std::scoped_lock lock(indexing_);
      if (Clock::now() > indexed_at_ + kSurveyInterval) index_.reset();
    }
    std::vector<EntryRef> entries;
    {
      const std::scoped_lock lock(mutex_);
      entries.reserve(by_id_.size());
      for (const auto& [id, known] : by_id_) entries.push_back(known.entry);
    }
    std::unique_lock counting(counting_);
    const Clock::time_point listed_at = Clock::now();
    const absl::StatusOr<std::vector<std::string>> ids = Noted(store_.Ids());
    if (!ids.ok()) return;
    SetCount(std::ssize(*ids));
    counting.unlock();
    if (ledger().is_in_use()) SyncLedger(*ids, listed_at);
    for (const EntryRef& entry : entries) {
      if (!std::ranges::binary_search(*ids, entry->info.id)) Confirm(entry);
    }
  }

  void AddToCount(int64_t change) {
    count_ += change;
    counting_credit_ += kFilesCountedPerChange;
    if (counting_credit_ >= count_) Recount();
  }

  void Recount() {
    counting_credit_ = 0;
    const std::scoped_lock lock(counting_);
    if (const auto count = Noted(store_.CountFiles()); count.ok()) SetCount(*count);
  }

  void SetCount(int64_t count) {
    count_ = count;
    counted_at_ = Clock::now();
  }

  const store::Store store_;
  const Clock::duration refresh_;
  std::atomic<int64_t> errors_ = 0;
  std::mutex counting_;  // Keeps an older count from overwriting a newer.
  std::atomic<int64_t> count_ = 0;
  std::atomic<int64_t> counting_credit_ = 0;  // In files.
  std::atomic<Clock::time_point> counted_at_;
  std::atomic<Clock::time_point> ledger_synced_at_ = Clock::time_point::min();

  std::mutex indexing_;  // Guards the next two.
  std::shared_ptr<const store::Store::Index> index_;
  Clock::time_point indexed_at_;

  std::mutex mutex_;  // Guards the next four.
  absl::flat_hash_map<std::string, Known> by_id_;
  absl::flat_hash_map<std::string, std::string> id_by_name_;
  absl::flat_hash_set<std::string> used_ids_;  // Of at least those that are `used`.
  Clock::time_point last_change_;

  TurnQueue writing_;
  BackgroundTasks lookups_;
  Periodic refresher_;
  Periodic surveyor_;
  StoreSweeper sweeper_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Catalog>> OpenStoreCatalog(const std::string& directory,
                                                          std::chrono::duration<double> refresh,
                                                          const Limits& limits,
                                                          Catalog::GoneHandler on_gone) {
  ABSL_ASSIGN_OR_RETURN(store::Store store, store::Store::Open(directory));
  return std::make_unique<StoreCatalog>(
      std::move(store), std::chrono::ceil<Clock::duration>(refresh), limits, std::move(on_gone));
}

}  // namespace quantd::engine
