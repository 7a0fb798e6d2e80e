#include "server/store/store.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "formats/status.h"
#include "server/store/files.h"
#include "server/store/weight_file.h"

namespace quantd::store {
namespace {

constexpr std::string_view kWeights = "weights";
constexpr std::string_view kNames = "names";
constexpr std::string_view kRequests = "requests";
constexpr std::string_view kPending = "pending";
constexpr std::string_view kWeightSuffix = ".safetensors";
constexpr std::string_view kClaimSuffix = ".claim";

// A bid is RANK-ID, and sorts as text.
constexpr int kRankDigits = 16;
// Between its request id and its name a writer has two directories to sync. One that takes longer
// than this is taken for dead.
constexpr std::chrono::seconds kClaimPatience(2);

std::string Digest(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

// The id in a bid or a claim.
std::string IdIn(std::string_view marker) {
  return std::string(marker.substr(marker.find('-') + 1));
}

std::optional<uint64_t> RankOf(std::string_view bid) {
  uint64_t rank = 0;
  const bool is_bid = bid.find('-') == kRankDigits && IsId(IdIn(bid)) &&
                      absl::SimpleAtoi(bid.substr(0, kRankDigits), &rank);
  return is_bid ? std::optional(rank) : std::nullopt;
}

// Gives a failure one of the codes that the class promises, and its remedy. It may be applied
// twice.
absl::Status Explained(const absl::Status& status) {
  constexpr std::string_view kStart = "in the store, ";
  const auto as = [&](absl::StatusCode code, std::string_view remedy) {
    return absl::Status(code, absl::StrCat(kStart, status.message(), "; ", remedy));
  };
  if (status.message().starts_with(kStart)) return status;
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

}  // namespace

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

absl::StatusOr<WeightInfo> Store::Put(const WeightInfo& info, const WeightTensors& tensors,
                                      absl::FunctionRef<absl::Status()> check_wanted) const {
  absl::Status wanted;
  absl::StatusOr<WeightInfo> live = Publish(info, tensors, [&] { return wanted = check_wanted(); });
  const bool is_settled = (live.ok() && live->id == info.id) || Erase(info.id).ok();
  if (is_settled) RemoveFile(Path(kPending, info.id)).IgnoreError();
  ABSL_RETURN_IF_ERROR(wanted);
  ABSL_RETURN_IF_ERROR(Explained(live.status()));
  return live;
}

absl::StatusOr<WeightInfo> Store::Publish(const WeightInfo& info, const WeightTensors& tensors,
                                          absl::FunctionRef<absl::Status()> check_wanted) const {
  ABSL_RETURN_IF_ERROR(AddMarker(Path(kPending), info.id));
  ABSL_RETURN_IF_ERROR(WriteWeightFile(WeightPath(info.id), info, tensors));
  ABSL_RETURN_IF_ERROR(check_wanted());
  if (!info.request_id.empty()) {
    ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> earlier, ClaimRequest(info));
    if (earlier) return *std::move(earlier);
  }
  if (!info.name.empty()) {
    ABSL_RETURN_IF_ERROR(ClaimName(info));
  }
  return info;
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
      // Without its file, a rival that was merely slow cannot take the name any more.
      if (IsId(rival)) {
        ABSL_RETURN_IF_ERROR(Erase(rival).status());
      }
      RemoveMarker(directory, rival);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return absl::UnavailableError(absl::StrCat("cannot take over ", Quoted(directory)));
}

absl::Status Store::ClaimName(const WeightInfo& info) const {
  const std::string directory = Path(kNames, Digest(info.name));
  ABSL_ASSIGN_OR_RETURN(const Bids before, ReadBids(directory));
  const uint64_t rank = before.markers.empty() ? 1 : *RankOf(before.markers.back()) + 1;
  const std::string bid = absl::StrFormat("%0*d-%s", kRankDigits, rank, info.id);
  ABSL_RETURN_IF_ERROR(AddMarker(directory, bid));
  ABSL_RETURN_IF_ERROR(SyncDirectory(directory));
  ABSL_RETURN_IF_ERROR(SyncDirectory(Path(kNames)));

  ABSL_ASSIGN_OR_RETURN(const Bids after, ReadBids(directory));
  // A higher holder has replaced this weight at once, which is no failure.
  if (std::ranges::binary_search(after.markers, bid) &&
      (!after.holder || after.markers[*after.holder] < bid)) {
    RemoveMarker(directory, bid);
    return absl::UnavailableError("the new weight was removed before it had its name");
  }
  RetireOutbid(after).IgnoreError();  // They no longer count, and the sweep tries again.
  return absl::OkStatus();
}

absl::StatusOr<Store::Bids> Store::ReadBids(std::string directory) const {
  Bids bids{.directory = std::move(directory)};
  std::vector<std::string> seen;
  // A file may go because a bid that is not in the list has replaced it. So an answer other than
  // the highest bid counts only if the list is still the same afterwards.
  while (true) {
    ABSL_ASSIGN_OR_RETURN(bids.markers, ListDirectory(bids.directory));
    std::erase_if(bids.markers, [](const std::string& marker) { return !RankOf(marker); });
    if (bids.markers.empty()) {
      ABSL_RETURN_IF_ERROR(CheckPresent());
    }
    if (bids.markers == seen) return bids;
    seen = bids.markers;
    bids.holder.reset();
    for (size_t i = seen.size(); !bids.holder && i-- > 0;) {
      ABSL_ASSIGN_OR_RETURN(const bool exists, HasFile(IdIn(seen[i])));
      if (exists) bids.holder = i;
    }
    if (bids.holder == seen.size() - 1) return bids;
  }
}

absl::Status Store::RetireOutbid(const Bids& bids) const {
  const size_t outbid = bids.holder.value_or(0);
  if (outbid == 0) return absl::OkStatus();
  // The holder's bid may be another writer's, who has not synced it yet.
  ABSL_RETURN_IF_ERROR(SyncDirectory(bids.directory));
  for (size_t i = 0; i < outbid; ++i) {
    ABSL_RETURN_IF_ERROR(Erase(IdIn(bids.markers[i])).status());
  }
  ABSL_RETURN_IF_ERROR(SyncDirectory(Path(kWeights)));
  for (size_t i = 0; i < outbid; ++i) RemoveMarker(bids.directory, bids.markers[i]);
  return absl::OkStatus();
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

absl::StatusOr<std::optional<std::string>> Store::HolderOfName(std::string_view name) const {
  const absl::StatusOr<Bids> bids = ReadBids(Path(kNames, Digest(name)));
  ABSL_RETURN_IF_ERROR(Explained(bids.status()));
  if (!bids->holder) return std::nullopt;
  return IdIn(bids->markers[*bids->holder]);
}

absl::StatusOr<bool> Store::IsLive(const WeightInfo& info) const {
  if (!info.name.empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> holder, HolderOfName(info.name));
    return holder == info.id;
  }
  absl::StatusOr<bool> is_live = HasFile(info.id);
  if (is_live.value_or(false) && !info.request_id.empty()) {
    is_live = Exists(absl::StrCat(Path(kRequests, Digest(info.request_id)), "/", info.id));
  }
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
    // The caller will acknowledge it, and its writer may have died short of these.
    for (const std::string& directory :
         {Path(kRequests), Path(kNames, Digest(info->name)), Path(kNames)}) {
      ABSL_RETURN_IF_ERROR(Explained(SyncDirectory(directory)));
    }
    return info;
  }
  return std::nullopt;
}

absl::StatusOr<WeightTensors> Store::Read(const WeightInfo& info) const {
  absl::StatusOr<WeightTensors> tensors = ReadWeightTensors(WeightPath(info.id));
  if (tensors.ok()) return tensors;
  if (HasFile(info.id).value_or(true)) return Explained(tensors.status());
  return absl::NotFoundError(absl::StrCat("the weight ", info.id, " has just been deleted"));
}

absl::StatusOr<std::vector<std::string>> Store::Ids() const {
  const auto names = ListDirectory(Path(kWeights));
  ABSL_RETURN_IF_ERROR(Explained(names.ok() ? CheckPresent() : names.status()));
  std::vector<std::string> ids;
  for (std::string_view name : *names) {
    if (absl::ConsumeSuffix(&name, kWeightSuffix) && IsId(name)) ids.emplace_back(name);
  }
  return ids;
}

// The outbid go first, or one of them would hold the name again.
absl::StatusOr<bool> Store::RemoveHolder(const Bids& bids) const {
  ABSL_RETURN_IF_ERROR(RetireOutbid(bids));
  const std::string& bid = bids.markers[*bids.holder];
  ABSL_ASSIGN_OR_RETURN(const bool erased, Erase(IdIn(bid)));
  ABSL_RETURN_IF_ERROR(SyncDirectory(Path(kWeights)));
  RemoveMarker(bids.directory, bid);
  return erased;
}

absl::StatusOr<bool> Store::Remove(std::string_view id) const {
  const absl::StatusOr<std::optional<WeightInfo>> info = Describe(id);
  if (info.ok() && !*info) return false;
  const auto remove = [&]() -> absl::StatusOr<bool> {
    if (info.ok() && !(*info)->name.empty()) {
      ABSL_ASSIGN_OR_RETURN(const Bids bids, ReadBids(Path(kNames, Digest((*info)->name))));
      if (!bids.holder || IdIn(bids.markers[*bids.holder]) != id) return false;
      return RemoveHolder(bids);
    }
    ABSL_ASSIGN_OR_RETURN(const bool erased, Erase(id));
    ABSL_RETURN_IF_ERROR(SyncDirectory(Path(kWeights)));
    return erased;
  };
  absl::StatusOr<bool> removed = remove();
  ABSL_RETURN_IF_ERROR(Explained(removed.status()));
  return removed;
}

absl::StatusOr<std::optional<std::string>> Store::RemoveName(std::string_view name) const {
  while (true) {
    const absl::StatusOr<Bids> bids = ReadBids(Path(kNames, Digest(name)));
    ABSL_RETURN_IF_ERROR(Explained(bids.status()));
    if (!bids->holder) return std::nullopt;
    const absl::StatusOr<bool> removed = RemoveHolder(*bids);
    ABSL_RETURN_IF_ERROR(Explained(removed.status()));
    if (*removed) return IdIn(bids->markers[*bids->holder]);
  }
}

absl::Status Store::Sweep(std::chrono::seconds grace) const {
  absl::Status status = SweepUnpublished(grace);
  status.Update(SweepMarkers(kNames, grace));
  status.Update(SweepMarkers(kRequests, grace));
  return Explained(status);
}

// A weight is judged only if its writer left a mark: a store that was copied without its names
// loses no file.
absl::Status Store::SweepUnpublished(std::chrono::seconds grace) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> files, ListDirectory(Path(kWeights)));
  for (const std::string& name : files) {
    const std::string path = Path(kWeights, name);
    if (name.starts_with(".quantd-") && name.ends_with(".tmp") && IsOlderThan(path, grace)) {
      RemoveFile(path).IgnoreError();
    }
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> marks, ListDirectory(Path(kPending)));
  for (const std::string& mark : marks) {
    const std::string path = Path(kPending, mark);
    const std::string id(absl::StripSuffix(mark, kClaimSuffix));
    if (!IsId(id) || !IsOlderThan(path, grace)) continue;
    if (id != mark) {
      RemoveMarker(path, id);
      continue;
    }
    if (HasFile(id).value_or(true)) {
      const absl::StatusOr<std::optional<WeightInfo>> info = Describe(id);
      if (!info.ok() || !IsOlderThan(WeightPath(id), grace)) continue;
      if (!*info && !Erase(id).ok()) continue;
    }
    RemoveFile(path).IgnoreError();
  }
  return absl::OkStatus();
}

absl::Status Store::SweepMarkers(std::string_view folder, std::chrono::seconds grace) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> digests, ListDirectory(Path(folder)));
  for (const std::string& digest : digests) {
    const std::string directory = Path(folder, digest);
    const auto markers = ListDirectory(directory);
    if (!markers.ok() || !IsOlderThan(directory, grace)) continue;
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

}  // namespace quantd::store
