#include "server/store/store.h"

#include <algorithm>
#include <filesystem>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "formats/status.h"
#include "server/store/files.h"
#include "server/store/layout.h"
#include "server/store/weight_file.h"

namespace quantd::store {
namespace {

// Between its request id and its name a writer has two directories to sync. One that takes longer
// than this is taken for dead.
constexpr std::chrono::seconds kClaimPatience(2);

}  // namespace

absl::Status Explained(const absl::Status& status) {
  constexpr std::string_view kStart = "in the store, ";
  const auto as = [&](absl::StatusCode code, std::string_view remedy) {
    return absl::Status(code, absl::StrCat(kStart, status.message(), "; ", remedy));
  };
  if (status.message().starts_with(kStart)) return status;
  if (IsOutOfDescriptors(status)) {
    return as(absl::StatusCode::kResourceExhausted,
              "try again, or raise the daemon's limit on file descriptors (ulimit -n)");
  }
  switch (status.code()) {
    using enum absl::StatusCode;
    case kOk:
      return status;
    case kResourceExhausted:
    case kOutOfRange:  // EFBIG
      return as(kResourceExhausted, "delete weights, or give --store more room");
    case kDataLoss:
      return as(kDataLoss, "restore the file, or delete the weight and create it again");
    case kPermissionDenied:
      return as(kFailedPrecondition, "let the daemon's user read and write --store");
    case kUnimplemented:
      return as(kFailedPrecondition, "use a daemon as new as the one that wrote to --store");
    default:
      return as(kUnavailable, "check the volume of --store, and try again");
  }
}

absl::StatusOr<Store> Store::Open(const std::string& directory) {
  Store store(directory);
  absl::Status made = MakeDirectory(directory);
  for (const std::string_view folder : {kNames, kRequests, kPending, kWeights}) {
    made.Update(MakeDirectory(store.Path(folder)));
  }
  if (made.ok()) made = SyncDirectory(directory);
  if (made.ok()) made = SyncDirectory(store.Path(".."));
  if (store.CheckPresent().ok()) return store;
  return absl::FailedPreconditionError(absl::StrCat(
      "--store is ", Quoted(directory), ", which cannot be used", made.ok() ? "" : ": ",
      made.message(), "; name a directory that the daemon's user can write"));
}

std::string Store::Path(std::string_view folder, std::string_view name) const {
  return absl::StrCat(root_, "/", folder, name.empty() ? "" : "/", name);
}

std::string Store::WeightPath(std::string_view id) const {
  return absl::StrCat(Path(kWeights, id), kWeightSuffix);
}

absl::Status Store::CheckPresent() const {
  ABSL_ASSIGN_OR_RETURN(const bool is_present, Exists(Path(kWeights, ".")));
  if (is_present) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(Quoted(Path(kWeights)), " has gone"));
}

absl::StatusOr<bool> Store::HasFile(std::string_view id) const {
  ABSL_ASSIGN_OR_RETURN(const bool exists, Exists(WeightPath(id)));
  ABSL_RETURN_IF_ERROR(exists ? absl::OkStatus() : CheckPresent());
  return exists;
}

absl::StatusOr<bool> Store::HasClaim(const WeightInfo& info) const {
  if (info.request_id.empty()) return true;
  return Exists(absl::StrCat(Path(kRequests, Digest(info.request_id)), "/", info.id));
}

absl::StatusOr<Store::PutOutcome> Store::Put(const WeightInfo& info, const WeightTensors& tensors,
                                             absl::FunctionRef<absl::Status()> check_wanted) const {
  absl::Status wanted;
  absl::StatusOr<PutOutcome> put = Publish(info, tensors, [&] { return wanted = check_wanted(); });
  const bool is_made = put.ok() && put->weight && put->weight->id == info.id;
  if (is_made || Erase(info.id).ok()) RemoveFile(Path(kPending, info.id)).IgnoreError();
  ABSL_RETURN_IF_ERROR(wanted);
  ABSL_RETURN_IF_ERROR(Explained(put.status()));
  return put;
}

absl::StatusOr<Store::PutOutcome> Store::Publish(
    const WeightInfo& info, const WeightTensors& tensors,
    absl::FunctionRef<absl::Status()> check_wanted) const {
  ABSL_RETURN_IF_ERROR(AddMarker(Path(kPending), info.id));
  ABSL_RETURN_IF_ERROR(WriteWeightFile(WeightPath(info.id), info, tensors));
  ABSL_RETURN_IF_ERROR(check_wanted());
  if (!info.request_id.empty()) {
    ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> earlier, ClaimRequest(info));
    if (earlier) return PutOutcome{std::move(earlier)};
  }
  return info.name.empty() ? PutOutcome{info} : ClaimName(info);
}

absl::StatusOr<std::optional<WeightInfo>> Store::ClaimRequest(const WeightInfo& info) const {
  const std::string claim = absl::StrCat(Path(kPending, info.id), kClaimSuffix);
  const std::string directory = Path(kRequests, Digest(info.request_id));
  const absl::Cleanup withdraw = [&] { RemoveMarker(claim, info.id); };
  ABSL_RETURN_IF_ERROR(AddMarker(claim, info.id));
  ABSL_RETURN_IF_ERROR(SyncDirectory(claim));
  const auto start = std::chrono::steady_clock::now();
  for (auto now = start; now < start + 5 * kClaimPatience; now = std::chrono::steady_clock::now()) {
    ABSL_ASSIGN_OR_RETURN(const bool won, MoveUnlessTaken(claim, directory));
    if (won) {
      ABSL_RETURN_IF_ERROR(SyncDirectory(Path(kRequests)));
      return std::nullopt;
    }
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> rivals, ListDirectory(directory));
    for (const std::string& rival : rivals) {
      // Looked at first: a writer that finishes in between is then found live.
      ABSL_ASSIGN_OR_RETURN(const bool is_writing, Exists(Path(kPending, rival)));
      ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> earlier, FindRequest(info.request_id));
      if (earlier) return earlier;
      if (is_writing && now < start + kClaimPatience) continue;
      // A rival that was merely slow sees in ClaimName that it has lost its claim.
      RemoveMarker(directory, rival);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return absl::UnavailableError(absl::StrCat("cannot take over ", Quoted(directory)));
}

absl::StatusOr<bool> Store::Erase(std::string_view id) const {
  const absl::StatusOr<WeightInfo> info = ReadWeightInfo(WeightPath(id));
  const absl::Status removed = RemoveFile(WeightPath(id));
  if (absl::IsNotFound(removed)) {
    ABSL_RETURN_IF_ERROR(CheckPresent());
    return false;
  }
  ABSL_RETURN_IF_ERROR(removed);
  if (info.ok() && !info->request_id.empty()) {
    RemoveMarker(Path(kRequests, Digest(info->request_id)), std::string(id));
  }
  return true;
}

absl::Status Store::NotDurable(const absl::Status& synced) {
  if (synced.ok()) return synced;
  return absl::UnavailableError(absl::StrCat(
      "the weight is deleted, but a loss of power could bring it back: ", synced.message()));
}

absl::StatusOr<bool> Store::IsLive(const WeightInfo& info) const {
  if (!info.name.empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> holder, HolderOfName(info.name));
    return holder == info.id;
  }
  absl::StatusOr<bool> is_live = HasFile(info.id);
  if (is_live.value_or(false)) is_live = HasClaim(info);
  ABSL_RETURN_IF_ERROR(Explained(is_live.status()));
  return is_live;
}

absl::StatusOr<std::optional<WeightInfo>> Store::Describe(std::string_view id) const {
  if (!IsId(id)) return std::nullopt;
  absl::StatusOr<WeightInfo> info = ReadWeightInfo(WeightPath(id));
  if (!info.ok() && !HasFile(id).value_or(true)) return std::nullopt;
  if (info.ok() && info->id != id) {
    info = absl::DataLossError(
        absl::StrCat(Quoted(WeightPath(id)), " holds the weight ", Quoted(info->id)));
  }
  ABSL_RETURN_IF_ERROR(Explained(info.status()));
  ABSL_ASSIGN_OR_RETURN(const bool is_live, IsLive(*info));
  if (!is_live) return std::nullopt;
  return *std::move(info);
}

absl::StatusOr<std::optional<WeightInfo>> Store::FindRequest(std::string_view request_id) const {
  const auto claims = ListDirectory(Path(kRequests, Digest(request_id)));
  ABSL_RETURN_IF_ERROR(Explained(claims.status()));
  for (const std::string& id : *claims) {
    ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> info, Describe(id));
    if (!info) continue;
    ABSL_RETURN_IF_ERROR(Explained(SyncMarkers(*info)));
    return info;
  }
  return std::nullopt;
}

absl::Status Store::SyncMarkers(const WeightInfo& info) const {
  for (const std::string& directory :
       {Path(kRequests), Path(kNames, Digest(info.name)), Path(kNames)}) {
    ABSL_RETURN_IF_ERROR(SyncDirectory(directory));
  }
  return absl::OkStatus();
}

absl::StatusOr<WeightTensors> Store::Read(const WeightInfo& info) const {
  absl::StatusOr<WeightTensors> tensors = ReadWeightTensors(WeightPath(info.id));
  if (tensors.ok()) return tensors;
  if (HasFile(info.id).value_or(true)) return Explained(tensors.status());
  return absl::NotFoundError(absl::StrCat("the weight ", info.id, " has just been deleted"));
}

absl::Status Store::VisitIds(absl::FunctionRef<void(std::string_view id)> visit) const {
  const absl::Status listed = VisitDirectory(Path(kWeights), [&](std::string_view name) {
    if (absl::ConsumeSuffix(&name, kWeightSuffix) && IsId(name)) visit(name);
  });
  return Explained(listed.ok() ? CheckPresent() : listed);
}

absl::StatusOr<std::vector<std::string>> Store::Ids() const {
  std::vector<std::string> ids;
  ABSL_RETURN_IF_ERROR(VisitIds([&](std::string_view id) { ids.emplace_back(id); }));
  std::ranges::sort(ids);
  return ids;
}

absl::StatusOr<int64_t> Store::CountFiles() const {
  int64_t count = 0;
  ABSL_RETURN_IF_ERROR(VisitIds([&](std::string_view) { ++count; }));
  return count;
}

absl::StatusOr<int64_t> Store::FreeBytes() const {
  constexpr uintmax_t kMostBytes = uintmax_t{1} << 60;
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(Path(kWeights), error);
  if (error) return Explained(absl::ErrnoToStatus(error.value(), "cannot measure the free space"));
  // Some network file systems report no size at all, and others a boundless one.
  return space.capacity == 0 ? kMostBytes : std::min(space.available, kMostBytes);
}

absl::StatusOr<bool> Store::Remove(std::string_view id) const {
  const absl::StatusOr<std::optional<WeightInfo>> info = Describe(id);
  if (info.ok() && !*info) return false;
  if (!info.ok() && !IsFaultOfFile(info.status())) return info.status();
  const auto remove = [&]() -> absl::StatusOr<bool> {
    if (info.ok() && !(*info)->name.empty()) {
      ABSL_ASSIGN_OR_RETURN(const Bids bids, ReadBids(Path(kNames, Digest((*info)->name))));
      return bids.HolderId() == id ? RemoveHolder(bids) : false;
    }
    ABSL_ASSIGN_OR_RETURN(const Directory weights, Directory::Open(Path(kWeights)));
    ABSL_ASSIGN_OR_RETURN(const bool erased, Erase(id));
    ABSL_RETURN_IF_ERROR(erased ? NotDurable(weights.Sync()) : absl::OkStatus());
    return erased;
  };
  absl::StatusOr<bool> removed = remove();
  ABSL_RETURN_IF_ERROR(Explained(removed.status()));
  return removed;
}

}  // namespace quantd::store
