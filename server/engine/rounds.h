// Round robin between tenants, in one queue.

#pragma once

#include <algorithm>
#include <cstdint>
#include <list>

#include "server/engine/tenant.h"

namespace quantd::engine {

// A tenant has at most one entry in each round. Callers who are no tenants count as one.
struct RoundPlace {
  const TenantUsage* tenant = nullptr;
  uint64_t round = 0;
};

// Sets `entry->place`, and inserts it. `current` is the round of the last to leave the queue's
// front.
template <typename Pointer>
std::list<Pointer>::iterator JoinLine(std::list<Pointer>& line, const Pointer& entry,
                                      const Tenant* tenant, uint64_t current) {
  RoundPlace& own = entry->place;
  own.tenant = tenant == nullptr ? nullptr : tenant->usage;
  const auto last_own = std::find_if(line.rbegin(), line.rend(), [&](const Pointer& other) {
    return other->place.tenant == own.tenant;
  });
  own.round = (last_own == line.rend() ? current : (*last_own)->place.round) + 1;
  const auto is_later = [&](const Pointer& other) { return other->place.round > own.round; };
  return line.insert(std::find_if(last_own.base(), line.end(), is_later), entry);
}

}  // namespace quantd::engine
