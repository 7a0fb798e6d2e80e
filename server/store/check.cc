// Finding what is wrong with a store, and mending what the files' own headers can.

#include <algorithm>
#include <functional>
#include <set>
#include <tuple>

#include "formats/status.h"
#include "server/store/files.h"
#include "server/store/layout.h"
#include "server/store/store.h"
#include "server/store/weight_file.h"

namespace quantd::store {

absl::StatusOr<Store> Store::OpenExisting(const std::string& directory) {
  Store store(directory);
  const absl::StatusOr<bool> has_weights = Exists(store.Path(kWeights, "."));
  if (has_weights.value_or(false)) return store;
  return InvalidArgument(
      Quoted(directory), " is no store: ",
      has_weights.ok() ? "it has no folder weights/" : has_weights.status().message(),
      "; name a daemon's --store, or what `quantctl store export` wrote");
}

absl::StatusOr<Store::Examination> Store::Examine(bool reads_tensors) const {
  Examination found;
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> misplaced, ExamineNames(found.faults));
  const auto is_misplaced = [&](const std::string& id) {
    return std::ranges::count(misplaced, id) > 0;
  };
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> ids, Ids());
  std::vector<WeightInfo> unmarked;
  for (const std::string& id : ids) {
    ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> info,
                          ExamineFile(id, reads_tensors, found.faults));
    if (!info) continue;
    ABSL_ASSIGN_OR_RETURN(const bool is_live, IsLive(*info));
    // One that is neither is on its way in or out, and is left to its writer or to the sweep.
    ABSL_ASSIGN_OR_RETURN(const bool is_unmarked, is_live ? false : IsUnmarked(*info));
    if (is_live) found.weights.push_back(*info);
    if (is_unmarked) unmarked.push_back(*info);
  }

  // A copy that was made during a replacement has two files for one name. The newer gets it.
  std::ranges::sort(unmarked, std::greater(),
                    [](const WeightInfo& info) { return std::tie(info.create_time, info.id); });
  std::set<std::string> restored_names;
  for (const WeightInfo& info : unmarked) {
    bool is_free = info.name.empty();
    if (!is_free) {
      ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> holder, HolderOfName(info.name));
      is_free = (!holder || is_misplaced(*holder)) && restored_names.insert(info.name).second;
    }
    found.faults.push_back({is_free ? Fault::Kind::kUnmarked : Fault::Kind::kSuperseded, info});
    if (is_free) found.weights.push_back(info);
  }
  return found;
}

absl::StatusOr<std::vector<std::string>> Store::ExamineNames(std::vector<Fault>& faults) const {
  std::vector<std::string> misplaced;
  ABSL_ASSIGN_OR_RETURN(const Index index, ReadIndex());
  for (const std::string& digest : index.name_digests) {
    ABSL_ASSIGN_OR_RETURN(const Bids bids, ReadBids(Path(kNames, digest)));
    if (!bids.holder) {
      if (bids.markers.empty()) continue;
      faults.push_back({Fault::Kind::kLostFile, {.id = IdIn(bids.markers.back())}, bids.directory});
      continue;
    }
    // ExamineFile reports one that cannot be read.
    const absl::StatusOr<WeightInfo> info = ReadWeightInfo(WeightPath(bids.HolderId()));
    if (!info.ok() || info->id != bids.HolderId() || Digest(info->name) == digest) continue;
    faults.push_back({Fault::Kind::kWrongName, *info, bids.directory});
    misplaced.push_back(info->id);
  }
  return misplaced;
}

// Nothing if the file has gone meanwhile, or its header is of no use.
absl::StatusOr<std::optional<WeightInfo>> Store::ExamineFile(const std::string& id,
                                                             bool reads_tensors,
                                                             std::vector<Fault>& faults) const {
  const std::string path = WeightPath(id);
  absl::StatusOr<WeightInfo> info = ReadWeightInfo(path);
  if (info.ok() && info->id != id) {
    info = absl::DataLossError(absl::StrCat(Quoted(path), " holds the weight ", Quoted(info->id)));
  }
  const absl::Status status =
      info.ok() && reads_tensors ? ReadWeightTensors(path).status() : info.status();
  if (!status.ok()) {
    ABSL_ASSIGN_OR_RETURN(const bool is_there, HasFile(id));
    if (!is_there) return std::nullopt;
    faults.push_back({Fault::Kind::kUnreadable, info.value_or(WeightInfo{.id = id}),
                      std::string(status.message())});
  }
  if (!info.ok()) return std::nullopt;
  return *std::move(info);
}

absl::Status Store::Repair(const Fault& fault) const {
  if (fault.kind == Fault::Kind::kUnreadable) return absl::DataLossError(fault.detail);
  // A copy that left out empty files often lacks the folders that held them.
  for (const std::string_view folder : {kNames, kRequests, kPending}) {
    ABSL_RETURN_IF_ERROR(MakeDirectory(Path(folder)));
  }
  if (fault.kind == Fault::Kind::kUnmarked) return RestoreMarkers(fault.weight);
  if (fault.kind == Fault::Kind::kSuperseded) return SetAside(fault.weight);
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> bids, ListDirectory(fault.detail));
  for (const std::string& bid : bids) {
    // A lost file may have been put back since it was missed.
    ABSL_ASSIGN_OR_RETURN(const bool has_file, HasFile(IdIn(bid)));
    if (!has_file || (fault.kind == Fault::Kind::kWrongName && IdIn(bid) == fault.weight.id)) {
      ABSL_RETURN_IF_ERROR(RemoveFile(absl::StrCat(fault.detail, "/", bid)));
    }
  }
  return SyncDirectory(fault.detail);
}

absl::Status Store::RestoreMarkers(const WeightInfo& info) const {
  if (!info.request_id.empty()) {
    const std::string directory = Path(kRequests, Digest(info.request_id));
    ABSL_RETURN_IF_ERROR(AddMarker(directory, info.id));
    ABSL_RETURN_IF_ERROR(SyncDirectory(directory));
    ABSL_RETURN_IF_ERROR(SyncDirectory(Path(kRequests)));
  }
  if (!info.name.empty()) {
    ABSL_ASSIGN_OR_RETURN(const Bids bids, ReadBids(Path(kNames, Digest(info.name))));
    ABSL_ASSIGN_OR_RETURN(const bool won, bids.holder ? false : TakeFreeName(bids, info.id));
    if (!won) return absl::AbortedError("another weight has taken the name meanwhile; check again");
  }
  return SyncDirectory(root_);
}

absl::Status Store::SetAside(const WeightInfo& info) const {
  ABSL_RETURN_IF_ERROR(MakeDirectory(Path(kLostAndFound)));
  const std::string place = absl::StrCat(Path(kLostAndFound, info.id), kWeightSuffix);
  ABSL_RETURN_IF_ERROR(MoveFile(WeightPath(info.id), place).status());
  return SyncDirectory(Path(kLostAndFound));
}

}  // namespace quantd::store
