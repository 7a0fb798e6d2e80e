#include "server/engine/weights.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "formats/byte_text.h"
#include "formats/status.h"
#include "formats/validate.h"
#include "ops/chain_call.h"
#include "server/engine/random_id.h"

namespace quantd::engine {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;
constexpr int kLoadThreads = 4;

// Of UTF-8 text: U+0000 to U+001F, and U+007F to U+009F.
bool HasControlCharacter(std::string_view text) {
  unsigned char previous = 0;
  for (const unsigned char byte : text) {
    if (byte < 0x20 || byte == 0x7F || (previous == 0xC2 && byte < 0xA0)) return true;
    previous = byte;
  }
  return false;
}

absl::Status CheckOptions(const WeightOptions& options, int64_t experts, int64_t n,
                          int64_t max_name_bytes, int64_t device_count) {
  if (std::ssize(options.name) > max_name_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat("name has ", options.name.size(),
                                                     " bytes; use at most ", max_name_bytes,
                                                     ", or raise the daemon's --max-name-bytes"));
  }
  if (HasControlCharacter(options.name)) {
    return InvalidArgument("name is ", Quoted(options.name), "; leave out the control characters");
  }
  if (options.request_id.size() > kMaxRequestIdBytes) {
    return InvalidArgument("request_id has ", options.request_id.size(), " bytes; use at most ",
                           kMaxRequestIdBytes);
  }
  if (options.replicas < 0 || options.replicas > device_count) {
    return InvalidArgument("replicas is ", options.replicas, "; use at most ", device_count,
                           ", the number of the daemon's devices");
  }
  if (options.replaces && options.name.empty()) {
    return InvalidArgument("replaces is set without a name; give the name that is to change hands");
  }
  if (options.replaces && !options.replaces->empty() && !store::IsId(*options.replaces)) {
    return InvalidArgument("replaces is ", Quoted(*options.replaces),
                           "; use the id of the name's holder, or the empty string for none");
  }
  return options.bias ? WidenBias(*options.bias, experts, n).status() : absl::OkStatus();
}

const std::string& IdOf(const EntryRef& entry) { return entry->info.id; }

bool HasPrefix(const Call& call) {
  return call.tenant() != nullptr && !call.tenant()->prefix.empty();
}

absl::Status CheckPrefix(std::string_view field, std::string_view name, const Call& call) {
  const Tenant* tenant = call.tenant();
  if (tenant == nullptr || name.starts_with(tenant->prefix)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat(field, "name is ", Quoted(name), ", but the caller ", tenant->name,
                   " may use only names that start with ", Quoted(tenant->prefix),
                   "; use such a name, or another token"));
}

// Each tenant has request ids of its own, so that none gets another's weight by repeating one.
std::string ScopedRequestId(const std::string& request_id, const Call& call) {
  if (call.tenant() == nullptr || request_id.empty()) return request_id;
  return absl::StrCat(call.tenant()->owner, " ", request_id);
}

// Tokens of one name have their request ids in common, but may differ in their prefixes.
absl::Status CheckRepeated(const WeightInfo& weight, const Call& call) {
  if (call.MayUse(weight)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "request_id has made a weight outside this token's prefix; use a new random one");
}

// What is known of a weight before its matrix is made.
WeightInfo Draft(const WeightOptions& options, int64_t matrix_bytes, const Call& call) {
  return {.name = options.name,
          .request_id = ScopedRequestId(options.request_id, call),
          .has_bias = options.bias.has_value(),
          .size_bytes = matrix_bytes + (options.bias ? options.bias->size_bytes() : 0),
          .replicas = std::max<int64_t>(options.replicas, 1),
          .replaces = options.replaces,
          .owner = call.tenant() == nullptr ? "" : call.tenant()->owner};
}

}  // namespace

Weights::Weights(std::unique_ptr<Catalog> catalog, Residency& residency, const DevicePool& pool,
                 const Limits& limits)
    : catalog_(std::move(catalog)),
      residency_(residency),
      pool_(pool),
      device_count_(std::ssize(pool.devices())),
      max_name_bytes_(limits.max_name_bytes),
      loads_("loading weights", kLoadThreads, limits.max_queue) {}

Weight Weights::Describe(const WeightInfo& info) const {
  return {info, residency_.DevicesOf(info.id)};
}

absl::Status Weights::Check(const WeightOptions& options, std::string_view field, int64_t experts,
                            int64_t n, int64_t least_bytes, Call& call) {
  ABSL_RETURN_IF_ERROR(
      Prefixed(field, CheckOptions(options, experts, n, max_name_bytes_, device_count_)));
  ABSL_RETURN_IF_ERROR(options.name.empty() ? absl::OkStatus()
                                            : CheckPrefix(field, options.name, call));
  ABSL_RETURN_IF_ERROR(catalog_->CheckRoom(options.name, call));
  if (call.tenant() == nullptr) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const WeightLedger::Room room, MeasureRoom(call));
  return catalog_->ledger().Check(*call.tenant(), Draft(options, least_bytes, call), room);
}

absl::StatusOr<WeightLedger::Room> Weights::MeasureRoom(Call& call) {
  ABSL_ASSIGN_OR_RETURN(WeightLedger::Room room, catalog_->MeasureRoom(call));
  if (catalog_->is_durable()) return room;
  room.device_bytes = 0;
  for (const PoolDevice& device : pool_.devices()) *room.device_bytes += device.weights.free();
  return room;
}

absl::StatusOr<Weights::AwaitedShare> Weights::ReserveAwaited(int64_t bytes, const Call& call) {
  std::optional<Budget::Reservation> of_tenant;
  if (const Tenant* tenant = call.tenant()) {
    Budget& awaited = tenant->usage->awaited_weight_bytes;
    // The ledger has already checked the size of a single replica.
    const int64_t most = std::max(
        FairShare(static_cast<int64_t>(awaited.used()), catalog_->free_host_bytes()), bytes);
    of_tenant = awaited.Reserve(bytes, most);
    if (!of_tenant) {
      return tenant->OverShare(absl::StrCat("may be quantizing ", ByteText(most), " of weights"),
                               "try again later", "--max-weight-bytes");
    }
  }
  ABSL_ASSIGN_OR_RETURN(Budget::Reservation of_daemon, catalog_->ReserveHost(bytes));
  return AwaitedShare{std::move(of_tenant), std::move(of_daemon)};
}

absl::StatusOr<Weight> Weights::Create(const WeightOptions& options, int64_t matrix_bytes,
                                       absl::FunctionRef<absl::StatusOr<Quantized>()> make,
                                       std::vector<QuantizeLoss> losses, Call& call) {
  const std::string id = store::IdFor(options.name, RandomId());
  WeightInfo info = Draft(options, matrix_bytes, call);
  info.id = id;
  if (call.tenant() != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const WeightLedger::Room room, MeasureRoom(call));
    ABSL_RETURN_IF_ERROR(catalog_->ledger().Reserve(*call.tenant(), info, room));
  }
  absl::Cleanup refund = [&] { catalog_->ledger().Remove(id); };
  ABSL_ASSIGN_OR_RETURN(Budget::Reservation share, catalog_->ReserveHost(info.size_bytes));
  WeightTensors tensors;
  ABSL_ASSIGN_OR_RETURN(tensors.matrix, make());
  // What it was made from may be shared memory, and have changed since it was checked.
  ABSL_RETURN_IF_ERROR(Validate(tensors.matrix));
  if (options.bias) {
    ABSL_ASSIGN_OR_RETURN(tensors.bias, options.bias->Clone());
  }
  info.create_time = std::chrono::system_clock::now();
  info.scheme = tensors.matrix.scheme;
  info.experts = tensors.matrix.experts;
  info.n = tensors.matrix.n;
  info.k = tensors.matrix.k;
  info.size_bytes = tensors.size_bytes();
  info.losses = std::move(losses);
  const auto entry = std::make_shared<Entry>(std::move(info));
  const Residency::Need need{
      entry, std::make_shared<const HostCopy>(std::move(share), std::move(tensors))};

  // The devices come first: a weight that fits none must neither be stored nor retire another.
  absl::Cleanup undo = [&] { residency_.Drop(id); };
  const int64_t replicas = entry->info.replicas;
  ABSL_RETURN_IF_ERROR(
      residency_.Place({&need, 1}, {replicas, replicas, catalog_->is_durable()}, call).status());
  ABSL_ASSIGN_OR_RETURN(const EntryRef live, catalog_->Add(entry, need.copy, call));
  if (IdOf(live) == id) {
    std::move(undo).Cancel();
    std::move(refund).Cancel();
    catalog_->ledger().Settle(live->info);
  }
  ABSL_RETURN_IF_ERROR(CheckRepeated(live->info, call));
  return Describe(live->info);
}

absl::StatusOr<std::optional<WeightInfo>> Weights::FindRepeated(const std::string& request_id,
                                                                Call& call) {
  ABSL_ASSIGN_OR_RETURN(std::optional<WeightInfo> info,
                        catalog_->FindRequest(ScopedRequestId(request_id, call), call));
  ABSL_RETURN_IF_ERROR(info ? CheckRepeated(*info, call) : absl::OkStatus());
  return info;
}

// An id's name never changes, so nothing can change between the check and the deletion.
absl::Status Weights::Delete(WeightKey key, Call& call) {
  if (HasPrefix(call)) {
    ABSL_RETURN_IF_ERROR(key.kind == WeightKey::Kind::kName ? CheckPrefix("weight.", key.text, call)
                                                            : Find(key, call).status());
  }
  return catalog_->Delete(key, call);
}

absl::StatusOr<EntryRef> Weights::Find(WeightKey key, Call& call) {
  if (!HasPrefix(call)) return catalog_->Find(key, call);
  if (key.kind == WeightKey::Kind::kName) {
    ABSL_RETURN_IF_ERROR(CheckPrefix("weight.", key.text, call));
    return catalog_->Find(key, call);
  }
  absl::StatusOr<EntryRef> entry = catalog_->Find(key, call);
  // A file that cannot be read does not say whose it is.
  const bool is_hidden =
      entry.ok() ? !call.MayUse((*entry)->info)
                 : absl::IsDataLoss(entry.status()) || absl::IsFailedPrecondition(entry.status());
  if (is_hidden) return Catalog::NoSuchWeight(key);
  return entry;
}

absl::StatusOr<std::vector<WeightInfo>> Weights::ListAfter(std::string id, size_t limit,
                                                           bool continues, Call& call) {
  constexpr size_t kMostAtOnce = 4096;
  std::vector<WeightInfo> page;
  for (size_t asked = limit;; asked = std::min(2 * asked, kMostAtOnce), continues = true) {
    ABSL_ASSIGN_OR_RETURN(std::vector<WeightInfo> found,
                          catalog_->ListAfter(id, asked, continues, call));
    if (!found.empty()) id = store::LastIdOf(found.back());
    for (WeightInfo& info : found) {
      if (page.size() < limit && call.MayUse(info)) page.push_back(std::move(info));
    }
    if (page.size() == limit || found.size() < asked) return page;
  }
}

absl::StatusOr<Lease> Weights::Acquire(std::span<const WeightKey> keys, Call& call) {
  // Each further round follows a replacement or deletion between the lookup and the read.
  while (true) {
    absl::InlinedVector<EntryRef, 1> entries(keys.size());
    std::vector<std::string>& ids = call.run().weight_ids;
    ids.resize(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(entries[i], Find(keys[i], call));
      ids[i] = IdOf(entries[i]);
    }
    if (std::optional<Lease> lease = residency_.Acquire(entries)) return *std::move(lease);
    // One that has just been retired is not worth loading again.
    if (std::ranges::none_of(entries, [](const EntryRef& entry) { return entry->gone.load(); })) {
      absl::StatusOr<Lease> lease = Load(entries, call);
      if (!absl::IsNotFound(lease.status())) return lease;
    }
    ABSL_RETURN_IF_ERROR(call.CheckWanted());
  }
}

absl::StatusOr<Lease> Weights::Load(std::span<const EntryRef> entries, Call& call) {
  std::vector<EntryRef> distinct(entries.begin(), entries.end());
  std::ranges::sort(distinct, {}, IdOf);
  distinct.erase(std::ranges::unique(distinct, {}, IdOf).begin(), distinct.end());
  std::string key;
  for (const EntryRef& entry : distinct) key += IdOf(entry);

  const Clock::time_point start = Clock::now();
  const absl::StatusOr<Lease> loaded = loads_.Run<Lease>(
      {key}, call, [this, distinct](Call& own) { return LoadDistinct(distinct, own); });
  call.run().load_seconds += SecondsSince(start);
  ABSL_RETURN_IF_ERROR(loaded.status());
  Lease lease{loaded->device};
  for (const EntryRef& entry : entries) {
    const auto place = std::ranges::lower_bound(distinct, IdOf(entry), {}, IdOf);
    lease.replicas.push_back(loaded->replicas[place - distinct.begin()]);
  }
  return lease;
}

absl::StatusOr<Lease> Weights::LoadDistinct(std::span<const EntryRef> entries, Call& call) {
  // The task before this one may have finished just after our caller had looked.
  if (std::optional<Lease> lease = residency_.Acquire(entries)) return *std::move(lease);
  std::vector<bool> missing = residency_.Missing(entries);
  misses_ += std::ranges::count(missing, true);
  std::vector<Residency::Need> needs;
  Residency::Demand demand{.most_devices = device_count_};
  for (const EntryRef& entry : entries) {
    needs.push_back({entry});
    demand.most_devices = std::clamp<int64_t>(entry->info.replicas, 1, demand.most_devices);
  }
  // Only if the device that has the others has no room is the second round needed, with them all.
  for (;; missing.flip()) {
    for (size_t i = 0; i < needs.size(); ++i) {
      if (!missing[i]) continue;
      ABSL_ASSIGN_OR_RETURN(needs[i].copy, catalog_->Read(*entries[i]));
    }
    absl::StatusOr<Lease> lease = residency_.Place(needs, demand, call);
    if (!absl::IsAborted(lease.status())) return lease;
  }
}

absl::StatusOr<Mapping> Weights::Map(WeightKey key, std::string_view sharing_key, Call& call) {
  // Each further round follows a load, or an eviction just after it.
  for (std::optional<Lease> loaded;;) {
    ABSL_ASSIGN_OR_RETURN(const EntryRef entry, Find(key, call));
    PoolDevice* device = residency_.FindDevice(sharing_key, IdOf(entry));
    if (device == nullptr) {
      return absl::FailedPreconditionError(
          "the daemon does not have the caller's GPU, or has other kernels than its library; use "
          "the library that came with the daemon, on one of its --devices");
    }
    call.run().device = device->name();
    absl::StatusOr<MappedReplica> hold = residency_.Share(*device, IdOf(entry), call);
    if (hold.ok()) {
      ABSL_ASSIGN_OR_RETURN(ExportedWeight exported, device->device->Export(*(*hold)->resident));
      return Mapping{std::move(exported), *std::move(hold)};
    }
    if (!absl::IsAborted(hold.status())) return hold.status();
    loaded.reset();
    ABSL_RETURN_IF_ERROR(call.CheckWanted());
    Residency::Need need{entry};
    ABSL_ASSIGN_OR_RETURN(need.copy, catalog_->Read(*entry));
    ++misses_;
    ABSL_ASSIGN_OR_RETURN(loaded, residency_.Place({&need, 1}, {.device = device}, call));
  }
}

absl::StatusOr<std::pair<Weight, WeightTensors>> Weights::Read(WeightKey key, Call& call) {
  using Copy = std::shared_ptr<const HostCopy>;
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const EntryRef entry, Find(key, call));
    absl::StatusOr<Copy> copy = entry->kept;
    if (entry->kept == nullptr) {
      const Clock::time_point start = Clock::now();
      copy = loads_.Run<Copy>({"the file of " + IdOf(entry)}, call,
                              [this, entry](Call&) { return catalog_->Read(*entry); });
      call.run().load_seconds += SecondsSince(start);
    }
    if (absl::IsNotFound(copy.status())) continue;
    ABSL_RETURN_IF_ERROR(copy.status());
    call.run().weight_ids = {IdOf(entry)};
    return std::pair(Describe(entry->info), (*copy)->tensors);
  }
}

}  // namespace quantd::engine
