// What the source files of Store share: the names in its directory, which docs/store.md describes,
// and the wording of its failures.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace quantd::store {

inline constexpr std::string_view kWeights = "weights";
inline constexpr std::string_view kNames = "names";
inline constexpr std::string_view kRequests = "requests";
inline constexpr std::string_view kReceipts = "receipts";
inline constexpr std::string_view kPending = "pending";
inline constexpr std::string_view kLostAndFound = "lost+found";
inline constexpr std::string_view kWeightSuffix = ".safetensors";

// In pending/, after an id. The first two are directories on their way to requests/ and names/.
inline constexpr std::string_view kClaimSuffix = ".claim";
inline constexpr std::string_view kBidSuffix = ".bid";
inline constexpr std::string_view kDeletedSuffix = ".deleted";
inline constexpr std::string_view kReplacedSuffix = ".replaced-by-";  // And the successor's id.

// A bid is RANK-ID, and sorts as text.
inline constexpr std::string_view kFirstRank = "0000000000000001";
inline std::string Bid(std::string_view rank, std::string_view id) {
  return absl::StrCat(rank, "-", id);
}
// The id in a bid, a claim or a receipt.
inline std::string IdIn(std::string_view marker) {
  return std::string(marker.substr(marker.find('-') + 1));
}

// Gives a failure one of the codes that Store promises, and its remedy. It may be applied twice.
absl::Status Explained(const absl::Status& status);

// Whether a failure to read a weight's header lies with that file, and so will not pass.
inline bool IsFaultOfFile(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsUnimplemented(status) ||
         absl::IsPermissionDenied(status) || absl::IsFailedPrecondition(status);
}

}  // namespace quantd::store
