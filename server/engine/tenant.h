// Callers who have a part of the daemon to themselves.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "server/engine/budget.h"
#include "server/store/weight.h"

namespace quantd::engine {

// What one tenant holds now, through all its tokens. Its weights are in the WeightLedger.
struct TenantUsage {
  Budget buffers{UINT64_MAX};
  Budget buffer_bytes{UINT64_MAX};
  Budget segment_bytes{UINT64_MAX};  // A part of buffer_bytes.
  Budget waiting_calls{UINT64_MAX};
  Budget awaited_weight_bytes{UINT64_MAX};  // Host memory for results of Quantize to keep.
  std::atomic<int64_t> open_streams = 0;
  std::atomic<int64_t> running_calls = 0;
  std::atomic<int64_t> request_bytes = 0;
  std::atomic<int64_t> unsent_bytes = 0;
};

// The most that a tenant without a limit of its own may hold of a resource: half of what the others
// leave. However many tenants take all that they can, some stays free.
inline int64_t FairShare(int64_t own, int64_t free) {
  return (own + std::max<int64_t>(free, 0)) / 2;
}
// The same for things that are counted, of which it may always have one.
inline int64_t FairCount(int64_t own, int64_t free) {
  return std::max<int64_t>(FairShare(own, free), 1);
}

// A caller whose token has a name, a prefix or a limit.
struct Tenant {
  std::string name;    // For messages, the log and the metrics.
  std::string owner;   // Marks its weights, also in the store. The name, if its token gives one.
  std::string prefix;  // Of the names that it may use.
  // Without one, it gets its fair share.
  std::optional<int64_t> max_buffer_bytes;
  std::optional<int64_t> max_weight_bytes;
  std::optional<int64_t> max_queue;
  TenantUsage* usage = nullptr;  // It outlives the engine.

  // Under a prefix, a weight that has no name is for its creator alone.
  bool MayUse(const store::WeightInfo& weight) const {
    if (prefix.empty()) return true;
    return weight.name.empty() ? weight.owner == owner : weight.name.starts_with(prefix);
  }

  // The two refusals. `excess` follows the name, and `option` is that of the token file.
  absl::Status OverLimit(std::string_view excess, std::string_view remedy,
                         std::string_view option) const {
    return absl::ResourceExhaustedError(absl::StrCat("the caller ", name, " ", excess, "; ", remedy,
                                                     ", or raise its ", option,
                                                     " in the daemon's --token-file"));
  }
  absl::Status OverShare(std::string_view excess, std::string_view remedy,
                         std::string_view flag) const {
    return absl::ResourceExhaustedError(absl::StrCat("the caller ", name, " ", excess,
                                                     ", which is half of what others leave; ",
                                                     remedy, ", or raise the daemon's ", flag));
  }
};

}  // namespace quantd::engine
