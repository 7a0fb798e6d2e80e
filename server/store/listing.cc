// Listing the store while it changes. A weight's file may go at any moment, but the directory of
// its name stays through every replacement. So named weights are found through names/.

#include <algorithm>
#include <map>
#include <set>

#include "formats/status.h"
#include "server/store/files.h"
#include "server/store/layout.h"
#include "server/store/store.h"

namespace quantd::store {
namespace {

// Of an id or a name's digest: the digits that the two share.
std::string_view NamePart(std::string_view text) { return text.substr(0, kNameDigits); }

}  // namespace

absl::StatusOr<Store::Index> Store::ReadIndex() const {
  absl::StatusOr<std::vector<std::string>> digests = ListDirectory(Path(kNames));
  ABSL_RETURN_IF_ERROR(Explained(digests.status()));
  std::erase_if(*digests, [](std::string_view name) { return !IsId(name.substr(0, 32)); });
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> ids, Ids());
  return Index{std::move(ids), *std::move(digests)};
}

absl::StatusOr<std::optional<WeightInfo>> Store::DescribeHolder(
    const std::string& name_digest) const {
  // The holder may be replaced before its file is read.
  for (std::string tried;;) {
    const absl::StatusOr<Bids> bids = ReadBids(Path(kNames, name_digest));
    ABSL_RETURN_IF_ERROR(Explained(bids.status()));
    if (!bids->holder || bids->HolderId() == tried) return std::nullopt;
    tried = bids->HolderId();
    ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> info, Describe(tried));
    if (info) return info;
  }
}

absl::StatusOr<std::vector<WeightInfo>> Store::ListAfter(
    const Index& index, std::string_view id, size_t limit,
    absl::FunctionRef<void(const absl::Status&)> on_damage) const {
  const std::vector<std::string>& digests = index.name_digests;
  auto next_id = std::ranges::upper_bound(index.ids, id);
  auto next_name = std::ranges::upper_bound(digests, NamePart(id), {}, NamePart);
  std::vector<WeightInfo> page;
  std::set<std::string> names;
  // The ids of release 0.1.0 do not follow their names. Such a holder waits here for its turn.
  std::map<std::string, WeightInfo> waiting;
  while (page.size() < limit && (next_id != index.ids.end() || next_name != digests.end())) {
    absl::StatusOr<std::optional<WeightInfo>> found = std::nullopt;
    if (next_name != digests.end() &&
        (next_id == index.ids.end() || NamePart(*next_name) <= NamePart(*next_id))) {
      const std::string& digest = *next_name++;
      found = DescribeHolder(digest);
      if (found.ok() && *found && NamePart((*found)->id) != NamePart(digest)) {
        waiting.emplace((*found)->id, **found);
        continue;
      }
    } else if (const std::string& file = *next_id++; waiting.contains(file)) {
      found = waiting.at(file);
    } else if (!std::ranges::binary_search(digests, NamePart(file), {}, NamePart)) {
      found = Describe(file);
    }
    if (!found.ok()) {
      if (!IsFaultOfFile(found.status())) return found.status();
      on_damage(found.status());
    } else if (*found && ((*found)->name.empty() || names.insert((*found)->name).second)) {
      page.push_back(**std::move(found));
    }
  }
  return page;
}

}  // namespace quantd::store
