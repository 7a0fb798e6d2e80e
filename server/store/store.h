#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/store/weight.h"

namespace quantd::store {

// A directory of weights that any number of threads and daemons share, without locks. A process
// may die between any two steps. docs/store.md has the layout and the order of the steps.
//
// A weight is live while its file exists and it holds its name or, having none, its request id.
// Every method blocks on I/O. A full disk or a lack of descriptors is ResourceExhausted, a torn or
// corrupt file DataLoss, a newer format or a lack of permission FailedPrecondition, and other
// trouble Unavailable.
class Store {
 public:
  struct PutOutcome {
    // The new weight, or the one that an earlier try with its request id made. Nothing if the
    // name's holder was not the one in `replaces`.
    std::optional<WeightInfo> weight;
    // The id of the holder that the new weight retired, or that stood in its way. Empty for none.
    std::string holder;
  };
  // The sorted entries of weights/ and names/ at some moment, from which pages are listed.
  struct Index {
    std::vector<std::string> ids;
    std::vector<std::string> name_digests;
  };
  // Something wrong with one weight or name.
  struct Fault {
    enum class Kind : uint8_t {
      kUnreadable,  // The file is torn, corrupt or of a newer format. No repair helps.
      kUnmarked,    // The weight has lost its markers. Repair restores them.
      kSuperseded,  // The same, but another weight has its name. Repair moves it to lost+found/.
      kLostFile,    // A name's weight has no file. Repair frees the name.
      kWrongName,   // A bid is for a weight that has another name. Repair removes the bid.
    };
    Kind kind;
    WeightInfo weight;   // Only the id, if the header is not known.
    std::string detail;  // Why the file is unreadable, or else the directory of the bid.
  };
  struct Examination {
    std::vector<WeightInfo> weights;  // Those that are live, or would be after a repair.
    std::vector<Fault> faults;        // In the order in which to repair them.
  };
  // Called between the steps of a long task, which ends early if it returns false.
  using GoOn = absl::FunctionRef<bool()>;

  // Creates `directory` if its parent exists. A store that cannot be written serves what it has.
  static absl::StatusOr<Store> Open(const std::string& directory);
  // Changes nothing. Fails unless `directory` holds a store.
  static absl::StatusOr<Store> OpenExisting(const std::string& directory);

  // Makes the weight live and durable, and retires the one that had its name. Any other outcome,
  // and any failure, changes nothing. `check_wanted` may cause a failure until just before the
  // weight counts.
  absl::StatusOr<PutOutcome> Put(const WeightInfo& info, const WeightTensors& tensors,
                                 absl::FunctionRef<absl::Status()> check_wanted) const;

  // The id of the live weight with this name.
  absl::StatusOr<std::optional<std::string>> HolderOfName(std::string_view name) const;
  // The live weight with this id, or this request id.
  absl::StatusOr<std::optional<WeightInfo>> Describe(std::string_view id) const;
  absl::StatusOr<std::optional<WeightInfo>> FindRequest(std::string_view request_id) const;
  // Reads no header.
  absl::StatusOr<bool> IsLive(const WeightInfo& info) const;

  // NotFound if its file has gone.
  absl::StatusOr<WeightTensors> Read(const WeightInfo& info) const;

  // Of all weight files, sorted. Some may not be live.
  absl::StatusOr<std::vector<std::string>> Ids() const;
  absl::StatusOr<int64_t> CountFiles() const;
  // On its volume.
  absl::StatusOr<int64_t> FreeBytes() const;

  absl::StatusOr<Index> ReadIndex() const;
  // The first `limit` live weights whose ids sort after `id`. A name in `index` is listed with the
  // holder that it has now. A damaged file hides no other: `on_damage` hears of it.
  absl::StatusOr<std::vector<WeightInfo>> ListAfter(
      const Index& index, std::string_view id, size_t limit,
      absl::FunctionRef<void(const absl::Status&)> on_damage) const;

  // Durably removes a live weight, also one that cannot be read. False if there was none. A failure
  // leaves the weight live, unless its message says otherwise.
  absl::StatusOr<bool> Remove(std::string_view id) const;
  // The same by name; returns the id.
  absl::StatusOr<std::optional<std::string>> RemoveName(std::string_view name) const;

  // Removes what dead writers left more than `grace` ago. It never removes a live weight.
  absl::Status Sweep(std::chrono::seconds grace, GoOn go_on) const;
  // The weights whose markers are missing, as after a copy that left out empty files. They are not
  // live, and the sweep leaves them alone.
  absl::StatusOr<std::vector<WeightInfo>> FindUnmarked(GoOn go_on) const;

  // Reads every marker and header, and with `reads_tensors` every byte. Daemons may use the store
  // meanwhile, and during a repair, which deletes no weight's file.
  absl::StatusOr<Examination> Examine(bool reads_tensors) const;
  absl::Status Repair(const Fault& fault) const;

 private:
  // The directory of one name. Its holder is the last bid whose file exists.
  struct Bids {
    std::string directory;
    std::vector<std::string> markers;  // Lowest first.
    std::vector<std::string> strays;   // Entries that are no bids.
    std::optional<size_t> holder;

    // Empty if there is none.
    std::string HolderId() const;
    std::string HolderPath() const;
  };

  explicit Store(std::string root) : root_(std::move(root)) {}

  // store.cc: the files of weights, and request ids.
  std::string Path(std::string_view folder, std::string_view name = "") const;
  std::string WeightPath(std::string_view id) const;
  // A volume that was unmounted, or whose handles are stale, says of every path that it is absent.
  // So an absence counts only if this passes afterwards.
  absl::Status CheckPresent() const;
  absl::StatusOr<bool> HasFile(std::string_view id) const;
  absl::StatusOr<bool> HasClaim(const WeightInfo& info) const;
  absl::Status VisitIds(absl::FunctionRef<void(std::string_view id)> visit) const;
  absl::StatusOr<PutOutcome> Publish(const WeightInfo& info, const WeightTensors& tensors,
                                     absl::FunctionRef<absl::Status()> check_wanted) const;
  // Nothing if `info` now holds its request id, or else the live weight that does.
  absl::StatusOr<std::optional<WeightInfo>> ClaimRequest(const WeightInfo& info) const;
  // For a weight that is about to be acknowledged, whose writer may have died short of its syncs.
  absl::Status SyncMarkers(const WeightInfo& info) const;
  // Removes a file and its claim on a request id. False if it was absent.
  absl::StatusOr<bool> Erase(std::string_view id) const;
  // The failure of a deletion that has taken effect.
  static absl::Status NotDurable(const absl::Status& synced);

  // names.cc: who holds a name, and changing that.
  absl::StatusOr<Bids> ReadBids(std::string directory) const;
  absl::StatusOr<PutOutcome> ClaimName(const WeightInfo& info) const;
  absl::StatusOr<PutOutcome> Refuse(const WeightInfo& info, const std::string& holder) const;
  // Each returns false if another writer changed the name first.
  absl::StatusOr<bool> TakeFreeName(const Bids& bids, const std::string& id) const;
  absl::StatusOr<bool> TakeHeldName(const Bids& bids, const std::string& id) const;
  absl::StatusOr<bool> RemoveHolder(const Bids& bids) const;
  absl::Status LeaveReceipt(const WeightInfo& info) const;
  absl::Status RetireOutbid(const Bids& bids) const;

  // listing.cc
  absl::StatusOr<std::optional<WeightInfo>> DescribeHolder(const std::string& name_digest) const;

  // check.cc
  // Returns the ids of the weights that hold a name which is not theirs.
  absl::StatusOr<std::vector<std::string>> ExamineNames(std::vector<Fault>& faults) const;
  absl::StatusOr<std::optional<WeightInfo>> ExamineFile(const std::string& id, bool reads_tensors,
                                                        std::vector<Fault>& faults) const;
  absl::Status RestoreMarkers(const WeightInfo& info) const;
  absl::Status SetAside(const WeightInfo& info) const;

  // sweep.cc
  absl::Status SweepPending(std::chrono::seconds grace, GoOn go_on) const;
  absl::Status SweepMarkers(std::string_view folder, std::chrono::seconds grace, GoOn go_on) const;
  absl::StatusOr<bool> IsUnmarked(const WeightInfo& info) const;

  std::string root_;
};

}  // namespace quantd::store
