// Which weights exist, and where their plain forms are.

#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/budget.h"
#include "server/engine/call.h"
#include "server/engine/limits.h"
#include "server/engine/weight.h"
#include "server/engine/weight_ledger.h"

namespace quantd::engine {

// A plain form in host memory, with its share of --max-weight-bytes.
struct HostCopy {
  Budget::Reservation share;
  WeightTensors tensors;
};

struct Entry {
  explicit Entry(WeightInfo info) : info(std::move(info)) {}

  const WeightInfo info;
  std::shared_ptr<const HostCopy> kept;  // Null with a store.
  // Set once it is deleted or replaced. Calls that hold it go on, but no device keeps it.
  mutable std::atomic<bool> gone = false;
};
using EntryRef = std::shared_ptr<const Entry>;

// Thread-safe, and never waits for a device. It must outlive its entries and host copies.
class Catalog {
 public:
  // Told of each entry that goes, with no lock held.
  using GoneHandler = std::function<void(const Entry&)>;

  Catalog(const Limits& limits, GoneHandler on_gone)
      : max_weights_(limits.max_weights),
        host_bytes_(limits.max_weight_bytes),
        on_gone_(std::move(on_gone)) {}
  virtual ~Catalog() = default;

  // True if Read can bring back a plain form that is no longer in memory.
  virtual bool is_durable() const = 0;

  // Refuses early a new weight that Add would find one too many.
  virtual absl::Status CheckRoom(const std::string& name, Call& call) = 0;
  // What is free on the host or in the store. It brings the ledger up to date too.
  virtual absl::StatusOr<WeightLedger::Room> MeasureRoom(Call& call) = 0;
  // Makes `entry` live, and retires the one that had its name. If a live weight has its request
  // id, nothing changes and that one is returned instead. FailedPrecondition if the name's holder
  // is not the one that it `replaces`, unless an earlier try met that condition.
  // This and Delete record in `call` what they changed.
  virtual absl::StatusOr<EntryRef> Add(const std::shared_ptr<Entry>& entry,
                                       std::shared_ptr<const HostCopy> copy, Call& call) = 0;
  // Frees the id and the name at once, and the memory when the last call lets go.
  virtual absl::Status Delete(WeightKey key, Call& call) = 0;

  virtual absl::StatusOr<EntryRef> Find(WeightKey key, Call& call) = 0;
  virtual absl::StatusOr<std::optional<WeightInfo>> FindRequest(const std::string& request_id,
                                                                Call& call) = 0;
  // The first `limit` weights whose ids sort after `id`. If the call `continues` a list whose last
  // page came from this catalog, weights that are newer than that page may be left out.
  virtual absl::StatusOr<std::vector<WeightInfo>> ListAfter(const std::string& id, size_t limit,
                                                            bool continues, Call& call) = 0;

  // May block on the store. NotFound if the weight has gone meanwhile.
  virtual absl::StatusOr<std::shared_ptr<const HostCopy>> Read(const Entry& entry) = 0;

  virtual int64_t count() const = 0;
  virtual int64_t store_errors() const { return 0; }

  // Sets aside host memory for a plain form.
  absl::StatusOr<Budget::Reservation> ReserveHost(int64_t bytes);
  int64_t host_bytes() const { return static_cast<int64_t>(host_bytes_.used()); }
  int64_t free_host_bytes() const { return static_cast<int64_t>(host_bytes_.free()); }

  // The catalog removes from it the weights that go.
  WeightLedger& ledger() { return ledger_; }

  static absl::Status NoSuchWeight(WeightKey key);

 protected:
  int64_t free_count() const { return max_weights_ - count(); }
  // `holder` is empty for none.
  static absl::Status OtherHolder(const WeightInfo& info, std::string_view holder);
  // Whether one more fits beside `count` others.
  absl::Status CheckCount(int64_t count) const;
  // Null is ignored.
  void Retire(const EntryRef& entry) const;

 private:
  const int64_t max_weights_;
  Budget host_bytes_;
  const GoneHandler on_gone_;
  WeightLedger ledger_;
};

// Weights that live and die with the process.
std::unique_ptr<Catalog> MakeMemoryCatalog(const Limits& limits, Catalog::GoneHandler on_gone);

// A cache over the store in `directory`. What other daemons create is seen at once, and what they
// replace or delete within `refresh`.
absl::StatusOr<std::unique_ptr<Catalog>> OpenStoreCatalog(const std::string& directory,
                                                          std::chrono::duration<double> refresh,
                                                          const Limits& limits,
                                                          Catalog::GoneHandler on_gone);

}  // namespace quantd::engine
