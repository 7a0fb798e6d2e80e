#include "server/engine/residency.h"

#include <algorithm>
#include <ranges>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "formats/byte_text.h"
#include "formats/status.h"

namespace quantd::engine {
namespace {

// Memory that is waited for belongs to running calls, and comes back within about one of them.
constexpr std::chrono::microseconds kRoomPoll(500);

Quantized Outline(Quantized matrix) {
  const auto hollow = [](Tensor& tensor) {
    tensor = Tensor::Placeholder(tensor.dtype(), tensor.shape());
  };
  hollow(matrix.codes);
  for (const QuantizedField& field : kOptionalTensors) {
    if (std::optional<Tensor>& tensor = matrix.*field.member) hollow(*tensor);
  }
  return matrix;
}

absl::StatusOr<std::optional<Tensor>> WideBias(const WeightTensors& tensors) {
  if (!tensors.bias) return std::nullopt;
  return WidenBias(*tensors.bias, tensors.matrix.experts, tensors.matrix.n);
}

bool IsAmong(const std::string& id, std::span<const Residency::Need> weights) {
  return std::ranges::any_of(weights, [&](const auto& need) { return need.entry->info.id == id; });
}

}  // namespace

// What it would take to bring some weights together on one device.
struct Residency::Offer {
  Holdings* holdings;
  std::span<const int64_t> sizes;
  int64_t held_bytes = 0;
  int64_t missing_bytes = 0;
  int64_t attainable_bytes = 0;  // Free, or held by others that can be evicted.
  bool lacks_copy = false;
  bool must_evict = false;
  // Lower is better: minus the free bytes, or else the last use of the first weight to go.
  int64_t cost = 0;

  bool is_possible() const { return !lacks_copy && missing_bytes <= attainable_bytes; }
  auto rank() const { return std::tuple(!is_possible(), -held_bytes, must_evict, cost); }
};

// For each weight, either its replica or the room for one.
struct Residency::Admission {
  Lease lease;
  std::vector<std::optional<Budget::Reservation>> room;
};

Residency::Residency(DevicePool& pool, int64_t max_queue)
    : pool_(pool),
      admitting_("room on a device", max_queue),
      sharing_("sharing weights", max_queue) {
  for (PoolDevice& device : pool.devices()) holdings_.push_back({&device});
}

std::shared_ptr<const Replica> Residency::Touch(Holdings& holdings,
                                                std::list<Slot>::iterator slot) {
  slot->last_use = ++uses_;
  holdings.slots.splice(holdings.slots.end(), holdings.slots, slot);
  return slot->replica;
}

void Residency::Remove(Holdings& holdings, std::list<Slot>::iterator slot, Removed& removed) {
  holdings.bytes -= slot->bytes();
  if (!slot->evictable()) holdings.fixed_bytes -= slot->bytes();
  removed.push_back(std::move(slot->replica));
  if (!slot->is_dropped) holdings.by_id.erase(slot->id);
  holdings.slots.erase(slot);
}

void Residency::Update(Holdings& holdings, Slot& slot, int holds,
                       std::shared_ptr<const Replica> replica) {
  const auto count = [&](int sign) {
    holdings.bytes += sign * slot.bytes();
    if (!slot.evictable()) holdings.fixed_bytes += sign * slot.bytes();
  };
  count(-1);
  slot.holds = holds;
  slot.replica = std::move(replica);
  count(+1);
}

std::optional<Lease> Residency::Acquire(std::span<const EntryRef> entries) {
  const auto load = [](const Holdings& holdings) {
    return std::pair(holdings.device->quick.depth(), holdings.device->depth());
  };
  const std::scoped_lock lock(mutex_);
  Holdings* best = nullptr;
  for (Holdings& holdings : holdings_) {
    const auto holds = [&](const EntryRef& entry) {
      return holdings.by_id.contains(entry->info.id);
    };
    if (!std::ranges::all_of(entries, holds)) continue;
    if (best == nullptr || load(holdings) < load(*best)) best = &holdings;
  }
  if (best == nullptr) return std::nullopt;
  Lease lease{best->device};
  lease.replicas.reserve(entries.size());
  for (const EntryRef& entry : entries) {
    lease.replicas.push_back(Touch(*best, best->by_id.at(entry->info.id)));
  }
  return lease;
}

std::vector<bool> Residency::Missing(std::span<const EntryRef> entries) const {
  std::vector<bool> fewest(entries.size(), true);
  const std::scoped_lock lock(mutex_);
  for (const Holdings& holdings : holdings_) {
    std::vector<bool> missing;
    for (const EntryRef& entry : entries)
      missing.push_back(!holdings.by_id.contains(entry->info.id));
    if (std::ranges::count(missing, true) < std::ranges::count(fewest, true)) fewest = missing;
  }
  return fewest;
}

Residency::Offer Residency::Appraise(Holdings& holdings, std::span<const Need> weights,
                                     std::span<const int64_t> sizes) {
  const Budget& budget = holdings.device->weights;
  const auto capacity = static_cast<int64_t>(budget.capacity());
  Offer offer{
      .holdings = &holdings, .sizes = sizes, .attainable_bytes = capacity - holdings.fixed_bytes};
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto held = holdings.by_id.find(weights[i].entry->info.id);
    if (held == holdings.by_id.end()) {
      offer.missing_bytes += sizes[i];
      offer.lacks_copy |= weights[i].copy == nullptr;
      continue;
    }
    offer.held_bytes += held->second->bytes();
    if (held->second->evictable()) offer.attainable_bytes -= held->second->bytes();
  }
  offer.must_evict = holdings.bytes + offer.missing_bytes > capacity;
  offer.cost = -static_cast<int64_t>(budget.free());
  if (offer.must_evict && offer.is_possible()) {
    offer.cost = std::ranges::find(holdings.slots, true, &Slot::evictable)->last_use;
  }
  return offer;
}

absl::Status Residency::NoRoom(std::span<const Offer> offers, std::span<const Need> weights,
                               const Demand& demand) {
  if (std::ranges::any_of(weights, [](const Need& need) { return need.copy == nullptr; })) {
    return absl::AbortedError("a weight left its device");
  }
  const auto possible = std::ranges::count_if(offers, &Offer::is_possible);
  const Offer& nearest = *std::ranges::min_element(
      offers.subspan(possible), {},
      [](const Offer& offer) { return offer.missing_bytes - offer.attainable_bytes; });
  const PoolDevice& device = *nearest.holdings->device;
  return absl::ResourceExhaustedError(absl::StrCat(
      weights.size() > 1 ? "the weights of the call, which must share a device, need "
                         : "the weight needs ",
      ByteText(nearest.missing_bytes), " on ", device.name(), ", but ",
      ByteText(nearest.attainable_bytes), " of its ", ByteText(device.weights.capacity()),
      " budget can be had; ", demand.least_devices > 1 ? "ask for fewer replicas, " : "",
      nearest.holdings->fixed_bytes > 0 ? "delete a weight" : "split the work",
      ", or raise the daemon's --device-budget"));
}

// A weight that is in use is evicted like any other. Its memory is freed when its calls end.
std::optional<Residency::Admission> Residency::TryAdmit(const Offer& offer,
                                                        std::span<const Need> weights,
                                                        Removed& removed) {
  Holdings& holdings = *offer.holdings;
  Budget& budget = holdings.device->weights;
  for (auto next = holdings.slots.begin();
       std::cmp_greater(holdings.bytes + offer.missing_bytes, budget.capacity());) {
    const auto slot = next++;
    if (!slot->evictable() || IsAmong(slot->id, weights)) continue;
    Remove(holdings, slot, removed);
    ++evictions_;
  }
  std::optional<Budget::Reservation> room = budget.Reserve(offer.missing_bytes);
  if (!room) return std::nullopt;
  Admission admission{{holdings.device}};
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto held = holdings.by_id.find(weights[i].entry->info.id);
    const bool is_held = held != holdings.by_id.end();
    admission.lease.replicas.push_back(is_held ? Touch(holdings, held->second) : nullptr);
    admission.room.push_back(is_held ? std::nullopt : std::optional(room->Split(offer.sizes[i])));
  }
  return admission;
}

// This cannot deadlock: it holds no memory while it waits, and waits only for work that needs no
// admission.
absl::StatusOr<std::vector<Residency::Admission>> Residency::Admit(std::span<const Need> weights,
                                                                   const Demand& demand,
                                                                   Call& call) {
  std::vector<std::vector<int64_t>> sizes(pool_.devices().size(),
                                          std::vector<int64_t>(weights.size()));
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].copy == nullptr) continue;
    const WeightTensors& tensors = weights[i].copy->tensors;
    ABSL_ASSIGN_OR_RETURN(const std::optional<Tensor> bias, WideBias(tensors));
    for (const PoolDevice& device : pool_.devices()) {
      sizes[device.index][i] = device.device->LoadBytes(tensors.matrix, bias).resident_bytes;
    }
  }

  TurnQueue::Ticket turn(admitting_);
  ABSL_RETURN_IF_ERROR(turn.Await(call));
  for (bool waits = false;;) {
    if (waits) std::this_thread::sleep_for(kRoomPoll);
    ABSL_RETURN_IF_ERROR(call.CheckWanted());
    Removed removed;
    std::vector<Admission> admissions;
    std::vector<Offer> offers;
    offers.reserve(sizes.size());
    const std::scoped_lock lock(mutex_);
    for (Holdings& holdings : holdings_) {
      if (demand.device != nullptr && demand.device != holdings.device) continue;
      offers.push_back(Appraise(holdings, weights, sizes[holdings.device->index]));
    }
    std::ranges::stable_sort(offers, {}, &Offer::rank);
    const int64_t count =
        std::min(demand.most_devices, std::ranges::count_if(offers, &Offer::is_possible));
    if (count < demand.least_devices) return NoRoom(offers, weights, demand);
    for (const Offer& offer : std::span(offers).first(count)) {
      if (auto admission = TryAdmit(offer, weights, removed)) {
        admissions.push_back(*std::move(admission));
      }
    }
    if (std::ssize(admissions) == count) return admissions;
    waits = removed.empty();
  }
}

absl::StatusOr<Lease> Residency::Place(std::span<const Need> weights, const Demand& demand,
                                       Call& call) {
  ABSL_ASSIGN_OR_RETURN(std::vector<Admission> admissions, Admit(weights, demand, call));
  // The first device is loaded last, so it is the one that the call reports.
  for (Admission& admission : std::views::reverse(admissions)) {
    PoolDevice& device = *admission.lease.device;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!admission.room[i]) continue;
      std::shared_ptr<const Replica>& replica = admission.lease.replicas[i];
      ABSL_ASSIGN_OR_RETURN(
          replica, Load(device, weights[i].copy->tensors, std::move(admission.room[i]), call));
      const Entry& entry = *weights[i].entry;
      const std::scoped_lock lock(mutex_);
      Holdings& holdings = holdings_[device.index];
      if (entry.gone || holdings.by_id.contains(entry.info.id)) continue;
      const auto slot = holdings.slots.insert(holdings.slots.end(),
                                              {entry.info.id, replica, demand.evictable, ++uses_});
      holdings.by_id[entry.info.id] = slot;
      holdings.bytes += slot->bytes();
      if (!slot->evictable()) holdings.fixed_bytes += slot->bytes();
    }
  }
  return std::move(admissions.front().lease);
}

absl::StatusOr<Lease> Residency::Borrow(PoolDevice& device, const Quantized& matrix, Call& call) {
  ABSL_ASSIGN_OR_RETURN(auto replica, Load(device, {matrix}, std::nullopt, call));
  return Lease{&device, {std::move(replica)}};
}

absl::StatusOr<std::shared_ptr<const Replica>> Residency::Load(
    PoolDevice& device, const WeightTensors& tensors, std::optional<Budget::Reservation> budget,
    Call& call) {
  auto replica = std::make_shared<Replica>();
  if (budget) replica->budget = std::make_shared<Budget::Reservation>(*std::move(budget));
  replica->outline = Outline(tensors.matrix);
  ABSL_ASSIGN_OR_RETURN(const std::optional<Tensor> bias, WideBias(tensors));
  const LoadSize size = device.device->LoadBytes(tensors.matrix, bias);
  DeviceQueue& queue = device.QueueForLoad(size.resident_bytes);
  call.run().device = device.name();
  TurnQueue::Ticket turn(queue);
  ABSL_RETURN_IF_ERROR(turn.Await(call));
  const auto load = [&](Budget::Reservation& memory) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(replica->resident,
                          queue.handle.Load(tensors.matrix, bias, call.run().trace));
    replica->memory = memory.Split(size.resident_bytes);
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(Operate(device, size.resident_bytes + size.scratch_bytes, call, load));
  return replica;
}

PoolDevice* Residency::FindDevice(std::string_view sharing_key, const std::string& id) const {
  PoolDevice* found = nullptr;
  const std::scoped_lock lock(mutex_);
  for (const Holdings& holdings : holdings_) {
    if (sharing_key.empty() || holdings.device->device->info().sharing_key != sharing_key) continue;
    if (found == nullptr || holdings.by_id.contains(id)) found = holdings.device;
  }
  return found;
}

absl::StatusOr<MappedReplica> Residency::Share(PoolDevice& device, const std::string& id,
                                               Call& call) {
  TurnQueue::Ticket turn(sharing_);
  ABSL_RETURN_IF_ERROR(turn.Await(call));
  Holdings& holdings = holdings_[device.index];
  std::unique_lock lock(mutex_);
  const auto held = holdings.by_id.find(id);
  if (held == holdings.by_id.end()) return absl::AbortedError("a weight left its device");
  const auto slot = held->second;
  std::shared_ptr<const Replica> replica = Touch(holdings, slot);
  Update(holdings, *slot, slot->holds + 1, replica);
  lock.unlock();
  const std::shared_ptr<void> ender(nullptr,
                                    [this, &holdings, slot](void*) { EndHold(holdings, slot); });

  if (!replica->padding) {
    const std::shared_ptr<const Replica> original = std::move(replica);
    ABSL_ASSIGN_OR_RETURN(replica, CopyToShare(device, *original, call));
    lock.lock();
    Update(holdings, *slot, slot->holds, replica);
    lock.unlock();
  }
  return MappedReplica(ender, replica.get());  // The slot keeps it.
}

absl::StatusOr<std::shared_ptr<const Replica>> Residency::CopyToShare(PoolDevice& device,
                                                                      const Replica& original,
                                                                      Call& call) {
  const auto own_bytes = static_cast<int64_t>(original.budget->bytes());
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, device.device->SharedBytes(own_bytes));
  auto copy = std::make_shared<Replica>();
  copy->budget = original.budget;
  copy->outline = original.outline;
  while (!(copy->padding = device.weights.Reserve(bytes - own_bytes))) {
    if (EvictIdle(device, bytes - own_bytes, /*or_fewer=*/true)) continue;
    return absl::ResourceExhaustedError(absl::StrCat(
        "a shared weight needs ", ByteText(bytes - own_bytes), " more on ", device.name(),
        ", whose budget is full; delete a weight, or raise the daemon's --device-budget"));
  }
  TurnQueue::Ticket turn(device.bulk);
  ABSL_RETURN_IF_ERROR(turn.Await(call));
  ABSL_RETURN_IF_ERROR(
      Operate(device, bytes, call, [&](Budget::Reservation& memory) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(copy->resident, device.bulk.handle.CopyToShare(*original.resident));
        copy->memory = memory.Split(bytes);
        return absl::OkStatus();
      }));
  return copy;
}

void Residency::EndHold(Holdings& holdings, std::list<Slot>::iterator slot) {
  Removed removed;
  const std::scoped_lock lock(mutex_);
  Update(holdings, *slot, slot->holds - 1, slot->replica);
  if (slot->holds == 0 && slot->is_dropped) Remove(holdings, slot, removed);
}

bool Residency::EvictIdle(PoolDevice& device, int64_t bytes, bool or_fewer) {
  Removed removed;
  std::vector<std::list<Slot>::iterator> idle;
  const std::scoped_lock lock(mutex_);
  Holdings& holdings = holdings_[device.index];
  for (auto slot = holdings.slots.begin(); slot != holdings.slots.end() && bytes > 0; ++slot) {
    if (!slot->evictable() || slot->replica.use_count() > 1) continue;
    idle.push_back(slot);
    bytes -= slot->bytes();
  }
  if (bytes > 0 && !or_fewer) return false;
  for (const auto slot : idle) Remove(holdings, slot, removed);
  evictions_ += std::ssize(idle);
  return !idle.empty();
}

absl::StatusOr<Budget::Reservation> Residency::ReserveMemory(PoolDevice& device, int64_t bytes,
                                                             const Call& call) {
  Budget& memory = device.memory;
  // Scratch is counted only just after it was reserved, hence the second look before a refusal.
  for (int refusals = 0;;) {
    if (std::optional<Budget::Reservation> share = memory.Reserve(bytes)) return *std::move(share);
    const int64_t returning = device.scratch_bytes;
    const auto free = static_cast<int64_t>(memory.free());
    if (free >= bytes || EvictIdle(device, bytes - free, /*or_fewer=*/false) ||
        EvictIdle(device, bytes - free - returning, /*or_fewer=*/false)) {
      continue;
    }
    refusals = free + returning >= bytes ? 0 : refusals + 1;
    if (refusals == 2) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the call needs ", ByteText(bytes), " on ", device.name(), ", but ", ByteText(free),
          " of its ", ByteText(memory.capacity()),
          " is free; split the request, delete a weight, or lower the daemon's --device-budget"));
    }
    ABSL_RETURN_IF_ERROR(call.CheckWanted());
    std::this_thread::sleep_for(kRoomPoll);
  }
}

absl::Status Residency::Operate(PoolDevice& device, int64_t bytes, const Call& call,
                                absl::FunctionRef<absl::Status(Budget::Reservation&)> operation) {
  ABSL_RETURN_IF_ERROR(pool_.CheckUsable());
  absl::StatusOr<Budget::Reservation> share = ReserveMemory(device, bytes, call);
  ABSL_RETURN_IF_ERROR(share.status());
  device.scratch_bytes += bytes;
  const absl::Cleanup finish = [&] {
    share->Split(share->bytes());  // Released first, while waiters still count on getting it.
    device.scratch_bytes -= bytes;
  };
  absl::Status status = operation(*share);
  // Another process may have taken memory that was free when the device was opened.
  if (absl::IsResourceExhausted(status) && EvictIdle(device, bytes, /*or_fewer=*/true)) {
    status = operation(*share);
  }
  return absl::IsUnavailable(status) ? pool_.Lose(device, status) : status;
}

void Residency::Drop(const std::string& id) {
  Removed removed;
  const std::scoped_lock lock(mutex_);
  for (Holdings& holdings : holdings_) {
    const auto held = holdings.by_id.find(id);
    if (held == holdings.by_id.end()) continue;
    const auto slot = held->second;
    holdings.by_id.erase(held);
    slot->is_dropped = true;
    if (slot->holds == 0) Remove(holdings, slot, removed);
  }
}

std::vector<std::string> Residency::DevicesOf(const std::string& id) const {
  std::vector<std::string> names;
  const std::scoped_lock lock(mutex_);
  for (const Holdings& holdings : holdings_) {
    if (holdings.by_id.contains(id)) names.push_back(holdings.device->name());
  }
  return names;
}

}  // namespace quantd::engine
