// Clearing away what dead writers left, and finding weights that have lost their markers.

#include <algorithm>

#include "formats/status.h"
#include "server/store/files.h"
#include "server/store/layout.h"
#include "server/store/store.h"
#include "server/store/weight_file.h"

namespace quantd::store {

absl::Status Store::Sweep(std::chrono::seconds grace, GoOn go_on) const {
  absl::Status status = SweepPending(grace, go_on);
  for (const std::string_view folder : {kReceipts, kNames, kRequests}) {
    if (go_on()) status.Update(SweepMarkers(folder, grace, go_on));
  }
  return Explained(status);
}

// The sweep looks only at weights that are marked in pending/, so a store that was copied without
// its empty files loses no weight.
absl::Status Store::SweepPending(std::chrono::seconds grace, GoOn go_on) const {
  ABSL_RETURN_IF_ERROR(VisitDirectory(Path(kWeights), [&](std::string_view name) {
    if (!name.starts_with(".quantd-") || !name.ends_with(".tmp")) return;
    const std::string path = Path(kWeights, name);
    if (IsOlderThan(path, grace)) RemoveFile(path).IgnoreError();
  }));
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> marks, ListDirectory(Path(kPending)));
  for (const std::string& mark : marks) {
    if (!go_on()) break;
    const std::string path = Path(kPending, mark);
    const std::string id = mark.substr(0, mark.find('.'));
    if (!IsId(id) || !IsOlderThan(path, grace)) continue;
    if (mark.ends_with(kClaimSuffix) || mark.ends_with(kBidSuffix)) {
      RemoveMarker(path, mark.ends_with(kBidSuffix) ? Bid(kFirstRank, id) : id);
      continue;
    }
    bool is_dead = mark.ends_with(kDeletedSuffix);
    if (!is_dead && HasFile(id).value_or(true)) {
      const absl::StatusOr<std::optional<WeightInfo>> info = Describe(id);
      if (!info.ok() || !IsOlderThan(WeightPath(id), grace)) continue;
      is_dead = !*info;
    }
    if (!is_dead || Erase(id).ok()) RemoveFile(path).IgnoreError();
  }
  return absl::OkStatus();
}

absl::Status Store::SweepMarkers(std::string_view folder, std::chrono::seconds grace,
                                 GoOn go_on) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> digests, ListDirectory(Path(folder)));
  for (const std::string& digest : digests) {
    if (!go_on()) break;
    const std::string directory = Path(folder, digest);
    if (!IsOlderThan(directory, grace)) continue;
    const auto markers = ListDirectory(directory);
    if (!markers.ok()) continue;
    if (markers->empty()) RemoveMarker(directory, "");
    if (folder == kNames && markers->size() > 1) {
      ABSL_ASSIGN_OR_RETURN(const Bids bids, ReadBids(directory));
      ABSL_RETURN_IF_ERROR(RetireOutbid(bids));
    }
    for (const std::string& marker : *markers) {
      if (IsId(IdIn(marker)) && !HasFile(IdIn(marker)).value_or(true)) {
        RemoveMarker(directory, marker);
      }
    }
  }
  return absl::OkStatus();
}

// A writer marks a weight as pending before it adds or takes its other markers, and removes that
// mark last. So the order of these checks keeps a weight that is on its way in or out from
// counting.
absl::StatusOr<bool> Store::IsUnmarked(const WeightInfo& info) const {
  const auto has_marker = [&]() -> absl::StatusOr<bool> {
    if (info.name.empty()) return HasClaim(info);
    ABSL_ASSIGN_OR_RETURN(const auto bids, ListDirectory(Path(kNames, Digest(info.name))));
    return std::ranges::count(bids, info.id, IdIn) > 0;
  };
  ABSL_ASSIGN_OR_RETURN(bool is_marked, has_marker());
  if (is_marked) return false;
  ABSL_RETURN_IF_ERROR(VisitDirectory(
      Path(kPending), [&](std::string_view mark) { is_marked |= mark.starts_with(info.id); }));
  if (is_marked) return false;
  ABSL_ASSIGN_OR_RETURN(is_marked, has_marker());
  return is_marked ? false : HasFile(info.id);
}

absl::StatusOr<std::vector<WeightInfo>> Store::FindUnmarked(GoOn go_on) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> ids, Ids());
  std::vector<WeightInfo> unmarked;
  for (const std::string& id : ids) {
    if (!go_on()) break;
    absl::StatusOr<WeightInfo> info = ReadWeightInfo(WeightPath(id));
    if (!info.ok()) continue;  // A call that uses the weight gets the error.
    const absl::StatusOr<bool> is_unmarked = IsUnmarked(*info);
    ABSL_RETURN_IF_ERROR(Explained(is_unmarked.status()));
    if (*is_unmarked) unmarked.push_back(*std::move(info));
  }
  return unmarked;
}

}  // namespace quantd::store
