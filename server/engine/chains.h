// Gemm in all its forms, from the weights' names to the batcher.

#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "server/engine/batcher.h"
#include "server/engine/engine.h"
#include "server/engine/weights.h"

namespace quantd::engine {

// The methods are those of Engine. Thread-safe.
class Chains {
 public:
  Chains(Weights& weights, Residency& residency, DevicePool& pool, const EngineOptions& options)
      : weights_(weights),
        residency_(residency),
        pool_(pool),
        limits_(options.limits),
        batcher_(residency, options.max_batch_rows) {}

  absl::StatusOr<std::unique_ptr<PendingChain>> Begin(std::span<const Layer> layers,
                                                      const Tensor& x, int64_t top_k,
                                                      const RowOptions& rows, Call& call);
  absl::StatusOr<ChainResult> Run(const Quantized& matrix, const Tensor& x,
                                  const GemmOptions& options, int64_t top_k, const RowOptions& rows,
                                  Call& call);

 private:
  // `is_final` is false if the caller will not get this result.
  absl::StatusOr<std::unique_ptr<PendingChain>> BeginOnOneDevice(std::span<const Layer> layers,
                                                                 const Tensor& x, int64_t top_k,
                                                                 const RowOptions& rows,
                                                                 bool is_final, Call& call);
  absl::StatusOr<ChainResult> RunEndingInList(std::span<const Layer> layers, const Tensor& x,
                                              int64_t top_k, const RowOptions& rows, Call& call);
  // Top-k over the weights of `layer`, each on a device that holds it.
  absl::StatusOr<ChainResult> RankList(const Layer& layer, const Tensor& x, int64_t top_k,
                                       const RowOptions& rows, Call& call);

  Weights& weights_;
  Residency& residency_;
  DevicePool& pool_;
  const Limits limits_;
  Batcher batcher_;
};

}  // namespace quantd::engine
