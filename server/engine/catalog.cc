#include "server/engine/catalog.h"

#include "formats/byte_text.h"
#include "formats/status.h"

namespace quantd::engine {

absl::StatusOr<Budget::Reservation> Catalog::ReserveHost(int64_t bytes) {
  if (std::optional<Budget::Reservation> share = host_bytes_.Reserve(bytes)) {
    return *std::move(share);
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("the weight needs ", ByteText(bytes), " of host memory, but ",
                   ByteText(host_bytes_.free()), " of the ", ByteText(host_bytes_.capacity()),
                   " for weights is free; ", is_durable() ? "try again later" : "delete a weight",
                   ", or raise the daemon's --max-weight-bytes"));
}

absl::Status Catalog::NoSuchWeight(WeightKey key) {
  return absl::NotFoundError(absl::StrCat(
      key.kind == WeightKey::Kind::kId ? "weight.id is " : "weight.name is ", Quoted(key.text),
      ", which no weight has; create it, or see ListWeights for those that exist"));
}

absl::Status Catalog::OtherHolder(const WeightInfo& info, std::string_view holder) {
  const std::string replaces = info.replaces.value_or("");
  if (replaces.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the name ", Quoted(info.name), " must be free, but the weight ", holder,
                     " has it; choose another name, or replace that weight"));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "replaces is ", Quoted(replaces), ", but ",
      holder.empty() ? "no weight" : absl::StrCat("the weight ", holder), " has the name ",
      Quoted(info.name), " now; get the name again, and make the change to what it holds"));
}

absl::Status Catalog::CheckCount(int64_t count) const {
  if (count < max_weights_) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("there are ", count, " weights, and at most ", max_weights_,
                   " may exist; delete one, or raise the daemon's --max-weights"));
}

void Catalog::Retire(const EntryRef& entry) const {
  if (entry == nullptr) return;
  entry->gone = true;
  on_gone_(*entry);
}

}  // namespace quantd::engine
