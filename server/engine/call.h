// What the engine knows of a call, and what it reports back.

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "devices/device.h"
#include "formats/placement.h"
#include "server/engine/tenant.h"

namespace quantd::engine {

using Clock = std::chrono::steady_clock;

// Nothing announces that a caller has given up, so a waiting call looks this often.
inline constexpr std::chrono::milliseconds kGiveUpPoll(20);

// A result of up to this size may be a slice of what was computed for several calls. Whoever keeps
// one beyond its call copies it.
inline constexpr int64_t kMostSharedBytes = 1 << 20;

inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// What a call did to the set of weights, for the audit log.
struct WeightChange {
  enum class Kind : uint8_t { kCreated, kReplaced, kDeleted };

  // `replaced_id` is empty if the name was free.
  static WeightChange Creation(const store::WeightInfo& weight, const std::string& replaced_id) {
    return {replaced_id.empty() ? Kind::kCreated : Kind::kReplaced, weight.id, weight.name,
            replaced_id};
  }

  Kind kind;
  std::string id;
  std::string name;
  std::string replaced_id;
};

// Where a call ran and how long each stage took.
struct RunInfo {
  std::string device;  // Empty until the call has reached one.
  double queue_seconds = 0;
  double load_seconds = 0;  // Waiting for weights that were not on a device, or for their files.
  Trace trace;              // Of the whole GEMM, if calls were merged.
  int batch_calls = 0;      // For a Gemm that ran: the calls that shared its GEMM, itself included.
  std::string_view scheme;  // The preset of the (first) matrix. Static.
  double work = 0;          // Multiply-adds for a Gemm, and otherwise the number of weights.
  std::vector<std::string> weight_ids;  // Of the kept weights that it used, as the call lists them.
  std::optional<WeightChange> change;
};

// One operation on behalf of one caller. The base class is a caller who waits for ever and can take
// any result. The engine uses it only on the thread that is in one of its methods.
class Call {
 public:
  // `tenant` must outlive the call. Without one, only the limits of the daemon apply.
  explicit Call(const Tenant* tenant = nullptr) : tenant_(tenant) {}
  virtual ~Call() = default;

  // Cancelled or DeadlineExceeded once the caller has given up.
  virtual absl::Status CheckWanted() const { return absl::OkStatus(); }

  // Told the least size of the result before it is computed. A failure ends the call.
  virtual absl::Status ExpectResult(int64_t /*elements*/, int64_t /*bytes*/) {
    return absl::OkStatus();
  }

  // Where the caller would like its results, or null. It may be used on any thread while the call
  // waits for them.
  virtual Placement* placement() { return nullptr; }

  RunInfo& run() { return run_; }
  const Tenant* tenant() const { return tenant_; }
  bool MayUse(const store::WeightInfo& weight) const {
    return tenant_ == nullptr || tenant_->MayUse(weight);
  }

 private:
  const Tenant* tenant_;
  RunInfo run_;
};

}  // namespace quantd::engine
