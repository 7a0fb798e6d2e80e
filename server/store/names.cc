// Who holds a name. Every change is one rename, which fails if another writer came first: the
// holder's bid is renamed to its successor's or out of the directory, and a first bid comes in with
// a directory of its own.

#include <algorithm>
#include <iterator>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "formats/status.h"
#include "server/store/files.h"
#include "server/store/layout.h"
#include "server/store/store.h"
#include "server/store/weight_file.h"

namespace quantd::store {
namespace {

// Each lost round means that another writer has succeeded, unless the directory is broken.
constexpr int kMaxRounds = 1000;

std::string_view RankOf(std::string_view bid) { return bid.substr(0, bid.find('-')); }

bool IsBid(std::string_view name) {
  const std::string_view rank = RankOf(name);
  return rank.size() == kFirstRank.size() && std::ranges::all_of(rank, absl::ascii_isdigit) &&
         IsId(IdIn(name));
}

absl::Status NeverSettles(const std::string& directory) {
  return absl::UnavailableError(absl::StrCat("cannot change the bid in ", Quoted(directory)));
}

}  // namespace

std::string Store::Bids::HolderId() const { return holder ? IdIn(markers[*holder]) : ""; }

std::string Store::Bids::HolderPath() const {
  return absl::StrCat(directory, "/", markers[holder.value_or(0)]);
}

absl::StatusOr<Store::Bids> Store::ReadBids(std::string directory) const {
  Bids bids{.directory = std::move(directory)};
  // A file may go because a bid that is not in the list has replaced it, and a list may show a bid
  // both before and after its rename. So any answer but a lone holder counts only if the list is
  // still the same afterwards.
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListDirectory(bids.directory));
    std::vector<std::string> markers;
    bids.strays.clear();
    std::ranges::partition_copy(entries, std::back_inserter(markers),
                                std::back_inserter(bids.strays), IsBid);
    if (markers.empty()) {
      ABSL_RETURN_IF_ERROR(CheckPresent());
    }
    if (markers == bids.markers) return bids;
    bids.markers = std::move(markers);
    bids.holder.reset();
    for (size_t i = bids.markers.size(); !bids.holder && i-- > 0;) {
      ABSL_ASSIGN_OR_RETURN(const bool exists, HasFile(IdIn(bids.markers[i])));
      if (exists) bids.holder = i;
    }
    if (bids.holder && bids.markers.size() == 1) return bids;
  }
}

absl::StatusOr<std::optional<std::string>> Store::HolderOfName(std::string_view name) const {
  const absl::StatusOr<Bids> bids = ReadBids(Path(kNames, Digest(name)));
  ABSL_RETURN_IF_ERROR(Explained(bids.status()));
  if (!bids->holder) return std::nullopt;
  return bids->HolderId();
}

absl::StatusOr<Store::PutOutcome> Store::ClaimName(const WeightInfo& info) const {
  const std::string directory = Path(kNames, Digest(info.name));
  for (int round = 0; round < kMaxRounds; ++round) {
    ABSL_ASSIGN_OR_RETURN(const Bids bids, ReadBids(directory));
    const std::string holder = bids.HolderId();
    // NFS may send a rename twice, and report that the second failed.
    if (holder == info.id) return PutOutcome{info};
    absl::StatusOr<WeightInfo> held = WeightInfo{};
    if (bids.holder) held = ReadWeightInfo(WeightPath(holder));
    if (!held.ok() && !IsFaultOfFile(held.status())) {
      if (HasFile(holder).value_or(true)) return held.status();
      continue;
    }
    if (held.ok() && !info.request_id.empty() && held->request_id == info.request_id) {
      ABSL_RETURN_IF_ERROR(SyncMarkers(*held));
      return PutOutcome{*std::move(held)};
    }
    if (info.replaces && *info.replaces != holder) return Refuse(info, holder);
    // After the bids were read: a retry that takes the claim later must change that same bid.
    ABSL_ASSIGN_OR_RETURN(const bool has_claim, HasClaim(info));
    if (!has_claim) return absl::UnavailableError("a retry of the create has taken over");
    ABSL_RETURN_IF_ERROR(held.ok() ? LeaveReceipt(*held) : absl::OkStatus());
    ABSL_ASSIGN_OR_RETURN(const bool won,
                          bids.holder ? TakeHeldName(bids, info.id) : TakeFreeName(bids, info.id));
    if (won) return PutOutcome{info, holder};
  }
  return NeverSettles(directory);
}

// A weight that was made under a condition leaves a receipt when it goes. Otherwise a retry of its
// create would be refused, and the caller would make the same change a second time.
absl::Status Store::LeaveReceipt(const WeightInfo& info) const {
  if (!info.replaces || info.request_id.empty()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(MakeDirectory(Path(kReceipts)));
  return AddMarker(Path(kReceipts, Digest(info.request_id)), info.id);
}

absl::StatusOr<Store::PutOutcome> Store::Refuse(const WeightInfo& info,
                                                const std::string& holder) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> receipts,
                        ListDirectory(Path(kReceipts, Digest(info.request_id))));
  const auto receipt = std::ranges::find_if(receipts, IsId);
  if (receipt == receipts.end()) return PutOutcome{.holder = holder};
  WeightInfo earlier = info;
  earlier.id = *receipt;
  return PutOutcome{std::move(earlier)};
}

absl::StatusOr<bool> Store::TakeFreeName(const Bids& bids, const std::string& id) const {
  for (const auto* entries : {&bids.markers, &bids.strays}) {
    for (const std::string& entry : *entries) RemoveMarker(bids.directory, entry);
  }
  const std::string bid = Bid(kFirstRank, id);
  const std::string draft = absl::StrCat(Path(kPending, id), kBidSuffix);
  const absl::Cleanup withdraw = [&] { RemoveMarker(draft, bid); };
  ABSL_RETURN_IF_ERROR(AddMarker(draft, bid));
  ABSL_RETURN_IF_ERROR(SyncDirectory(draft));
  ABSL_ASSIGN_OR_RETURN(const bool won, MoveUnlessTaken(draft, bids.directory));
  if (!won) return false;
  absl::Status synced = SyncDirectory(Path(kNames));
  // If the bid cannot be taken back, another writer has already replaced the weight.
  if (synced.ok() || !RemoveFile(absl::StrCat(bids.directory, "/", bid)).ok()) return true;
  return synced;
}

absl::StatusOr<bool> Store::TakeHeldName(const Bids& bids, const std::string& id) const {
  ABSL_RETURN_IF_ERROR(RetireOutbid(bids));
  const std::string holder = bids.HolderId();
  const std::string mark = absl::StrCat(holder, kReplacedSuffix, id);
  ABSL_RETURN_IF_ERROR(AddMarker(Path(kPending), mark));
  absl::Cleanup unmark = [&] { RemoveFile(Path(kPending, mark)).IgnoreError(); };
  const std::string old_bid = bids.HolderPath();
  const std::string new_bid =
      absl::StrCat(bids.directory, "/", Bid(RankOf(bids.markers[bids.holder.value_or(0)]), id));
  ABSL_ASSIGN_OR_RETURN(const bool won, MoveFile(old_bid, new_bid));
  if (!won) return false;

  absl::Status sound = SyncDirectory(bids.directory);
  // The holder's writer may not have synced it yet.
  if (sound.ok()) sound = SyncDirectory(Path(kNames));
  if (sound.ok() && !HasFile(id).value_or(true)) {
    sound = absl::UnavailableError("the new weight was removed before it had its name");
  }
  // If the bid cannot be taken back, another writer has already replaced the weight.
  if (!sound.ok() && MoveFile(new_bid, old_bid).value_or(false)) return sound;
  // The old holder no longer counts. If its file stays, the mark leads the sweep to it.
  if (!Erase(holder).ok() || !SyncDirectory(Path(kWeights)).ok()) std::move(unmark).Cancel();
  return true;
}

// Daemons of release 0.1.0 replace a holder by adding a higher bid, and may leave the lower ones.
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

absl::StatusOr<bool> Store::RemoveHolder(const Bids& bids) const {
  // Removes the weights with lower bids first, or one of them would hold the name again.
  ABSL_RETURN_IF_ERROR(RetireOutbid(bids));
  const std::string id = bids.HolderId();
  // A deletion must work on a full disk, so it does without the receipt and the mark there.
  if (const auto info = ReadWeightInfo(WeightPath(id)); info.ok()) {
    LeaveReceipt(*info).IgnoreError();
  }
  const std::string mark = absl::StrCat(Path(kPending, id), kDeletedSuffix);
  {
    ABSL_ASSIGN_OR_RETURN(const Directory directory, Directory::Open(bids.directory));
    if (!MoveFile(bids.HolderPath(), mark).value_or(false)) {
      const absl::Status removed = RemoveFile(bids.HolderPath());
      if (absl::IsNotFound(removed)) return false;
      ABSL_RETURN_IF_ERROR(removed);
    }
    ABSL_RETURN_IF_ERROR(NotDurable(directory.Sync()));
  }
  RemoveMarker(bids.directory, "");
  if (Erase(id).ok() && SyncDirectory(Path(kWeights)).ok()) RemoveFile(mark).IgnoreError();
  return true;
}

absl::StatusOr<std::optional<std::string>> Store::RemoveName(std::string_view name) const {
  const std::string directory = Path(kNames, Digest(name));
  for (int round = 0; round < kMaxRounds; ++round) {
    const absl::StatusOr<Bids> bids = ReadBids(directory);
    ABSL_RETURN_IF_ERROR(Explained(bids.status()));
    if (!bids->holder) return std::nullopt;
    const absl::StatusOr<bool> removed = RemoveHolder(*bids);
    ABSL_RETURN_IF_ERROR(Explained(removed.status()));
    if (*removed) return bids->HolderId();
  }
  return Explained(NeverSettles(directory));
}

}  // namespace quantd::store
