#pragma once

#include <chrono>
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
// Every method blocks on I/O. A full disk is ResourceExhausted, a torn or corrupt file DataLoss,
// a newer format or a lack of permission FailedPrecondition, and other trouble Unavailable.
class Store {
 public:
  // Creates `directory` if its parent exists. A store that cannot be written serves what it has.
  static absl::StatusOr<Store> Open(const std::string& directory);

  // Makes the weight live and durable, and retires the one that had its name. If a live weight has
  // its request id, nothing changes and that one is returned instead. A failure changes nothing;
  // `check_wanted` may cause one until just before the weight counts.
  absl::StatusOr<WeightInfo> Put(const WeightInfo& info, const WeightTensors& tensors,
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

  // Durably removes a live weight, also one that cannot be read. False if there was none.
  absl::StatusOr<bool> Remove(std::string_view id) const;
  // The same by name; returns the id.
  absl::StatusOr<std::optional<std::string>> RemoveName(std::string_view name) const;

  // Removes what dead writers left more than `grace` ago. It never removes a live weight.
  absl::Status Sweep(std::chrono::seconds grace) const;

 private:
  // The bids for one name, lowest first. The holder is the last whose file exists.
  struct Bids {
    std::string directory;
    std::vector<std::string> markers;
    std::optional<size_t> holder;
  };

  explicit Store(std::string root) : root_(std::move(root)) {}

  std::string Path(std::string_view folder, std::string_view name = "") const;
  std::string WeightPath(std::string_view id) const;
  // A volume that was unmounted, or whose handles are stale, says of every path that it is absent.
  // So an absence counts only if this passes afterwards.
  absl::Status CheckPresent() const;
  absl::StatusOr<bool> HasFile(std::string_view id) const;

  absl::StatusOr<WeightInfo> Publish(const WeightInfo& info, const WeightTensors& tensors,
                                     absl::FunctionRef<absl::Status()> check_wanted) const;
  // Nothing if `info` now holds its request id, or else the live weight that does.
  absl::StatusOr<std::optional<WeightInfo>> ClaimRequest(const WeightInfo& info) const;
  absl::Status ClaimName(const WeightInfo& info) const;

  absl::StatusOr<Bids> ReadBids(std::string directory) const;
  absl::Status RetireOutbid(const Bids& bids) const;
  absl::StatusOr<bool> RemoveHolder(const Bids& bids) const;
  // Removes a file and its claim on a request id. False if it was absent.
  absl::StatusOr<bool> Erase(std::string_view id) const;

  absl::Status SweepUnpublished(std::chrono::seconds grace) const;
  absl::Status SweepMarkers(std::string_view folder, std::chrono::seconds grace) const;

  std::string root_;
};

}  // namespace quantd::store
