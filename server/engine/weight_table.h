// The weights that callers can name.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "kernels/device.h"
#include "server/engine/device_pool.h"

namespace quantd::engine {

struct Weight {
  std::string id;
  std::string name;        // May be empty.
  std::string request_id;  // May be empty.
  std::chrono::system_clock::time_point create_time;
  // The plain form stays on the host, for everything but Gemm.
  Quantized matrix;
  std::optional<Tensor> bias;
  // If Quantize made it, what each source lost: a repeated request gets the same reply.
  std::vector<QuantizeLoss> losses;
  DeviceQueue* queue = nullptr;
  std::unique_ptr<ResidentWeight> resident;

  int64_t size_bytes() const { return matrix.size_bytes() + (bias ? bias->size_bytes() : 0); }
};

// Keeps a weight and its device memory alive, also after it was deleted.
using WeightLease = std::shared_ptr<const Weight>;

struct WeightKey {
  enum class Kind : uint8_t { kId, kName };
  Kind kind;
  std::string_view text;
};

// Thread-safe, and never waits for a device.
class WeightTable {
 public:
  struct Totals {
    int64_t count = 0;
    int64_t bytes = 0;
  };

  // Adds `weight`, and deletes the one that had its name. If a live weight has its request id,
  // nothing changes and that one is returned instead.
  WeightLease Insert(WeightLease weight);

  // NotFound if there is none.
  absl::StatusOr<WeightLease> Find(WeightKey key) const;
  // Null if there is none.
  WeightLease FindByRequestId(std::string_view request_id) const;

  // The first `limit` weights whose ids sort after `id`.
  std::vector<WeightLease> ListAfter(std::string_view id, size_t limit) const;

  // Frees the id and the name at once, and the memory when the last lease ends.
  absl::Status Delete(WeightKey key);

  Totals totals() const;

 private:
  using Index = std::map<std::string, WeightLease, std::less<>>;

  absl::StatusOr<WeightLease> FindLocked(WeightKey key) const;
  void EraseLocked(const Weight& weight);

  mutable std::mutex mutex_;  // Guards what follows.
  Index by_id_;
  Index by_name_;
  Index by_request_id_;
  int64_t bytes_ = 0;
};

}  // namespace quantd::engine
