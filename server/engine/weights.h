#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/engine/background_tasks.h"
#include "server/engine/catalog.h"
#include "server/engine/residency.h"

namespace quantd::engine {

// The life of a weight, between the catalog that says that it exists and the devices that hold it.
// It shows a tenant only the weights that it may use. Thread-safe.
class Weights {
 public:
  // `catalog` drops from `residency` what goes.
  Weights(std::unique_ptr<Catalog> catalog, Residency& residency, const DevicePool& pool,
          const Limits& limits);

  // Refuses what Create would, as far as that can be told before the matrix is made. `field` is the
  // path of the options, with its dot. `experts` is 0 for none.
  absl::Status Check(const WeightOptions& options, std::string_view field, int64_t experts,
                     int64_t n, int64_t least_bytes, Call& call);
  // Host memory for a matrix that is yet to be made, which may have to wait in a queue.
  struct AwaitedShare {
    std::optional<Budget::Reservation> of_tenant;
    Budget::Reservation of_daemon;
  };
  absl::StatusOr<AwaitedShare> ReserveAwaited(int64_t bytes, const Call& call);
  // Sets aside about `matrix_bytes` of host memory, and makes a weight of what `make` then returns:
  // a valid matrix that shares no memory with the request.
  absl::StatusOr<Weight> Create(const WeightOptions& options, int64_t matrix_bytes,
                                absl::FunctionRef<absl::StatusOr<Quantized>()> make,
                                std::vector<QuantizeLoss> losses, Call& call);

  absl::StatusOr<std::optional<WeightInfo>> FindRepeated(const std::string& request_id, Call& call);
  absl::Status Delete(WeightKey key, Call& call);

  // PermissionDenied for a name outside the tenant's prefix, and NotFound for the id of such a
  // weight. So neither tells whether it exists.
  absl::StatusOr<EntryRef> Find(WeightKey key, Call& call);
  // As Catalog::ListAfter.
  absl::StatusOr<std::vector<WeightInfo>> ListAfter(std::string id, size_t limit, bool continues,
                                                    Call& call);

  // The weights on one device, in the order of `keys`. They are loaded there if need be.
  absl::StatusOr<Lease> Acquire(std::span<const WeightKey> keys, Call& call);
  // As Engine::Map.
  absl::StatusOr<Mapping> Map(WeightKey key, std::string_view sharing_key, Call& call);
  absl::StatusOr<std::pair<Weight, WeightTensors>> Read(WeightKey key, Call& call);

  Weight Describe(const WeightInfo& info) const;
  Catalog& catalog() const { return *catalog_; }
  int64_t misses() const { return misses_; }

 private:
  absl::StatusOr<WeightLedger::Room> MeasureRoom(Call& call);
  absl::StatusOr<Lease> Load(std::span<const EntryRef> entries, Call& call);
  absl::StatusOr<Lease> LoadDistinct(std::span<const EntryRef> entries, Call& call);

  const std::unique_ptr<Catalog> catalog_;
  Residency& residency_;
  const DevicePool& pool_;
  const int64_t device_count_;
  const int64_t max_name_bytes_;
  std::atomic<int64_t> misses_ = 0;
  BackgroundTasks loads_;
};

}  // namespace quantd::engine
