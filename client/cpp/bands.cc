#include "client/cpp/bands.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <utility>
#include <vector>

#include "formats/stack.h"
#include "formats/status.h"

namespace quantd::client {
namespace {

// Small enough for the first to reach the device soon, and for 4-bit results to come back inline.
constexpr int64_t kBandBytes = 8 << 20;
constexpr int64_t kMinBands = 4;

QuantizeLoss MergeLosses(const std::vector<QuantizeReply>& bands) {
  QuantizeLoss total;
  double error_norm = 0;
  for (const QuantizeReply& band : bands) {
    const QuantizeLoss& loss = band.losses.front();
    error_norm = std::hypot(error_norm, loss.relative_rms_error * loss.source_norm);
    total.source_norm = std::hypot(total.source_norm, loss.source_norm);
    total.max_abs_error = std::max(total.max_abs_error, loss.max_abs_error);
    total.dropped_nonzeros += loss.dropped_nonzeros;
  }
  if (total.source_norm > 0) total.relative_rms_error = error_norm / total.source_norm;
  return total;
}

// Bands wait for one another, so only the time of the device counts as the daemon's.
RunInfo MergeRuns(const std::vector<QuantizeReply>& bands, double seconds) {
  const RunInfo& first = bands.front().run;
  RunInfo total{.device = first.device, .kernel = first.kernel, .request_id = first.request_id};
  for (const QuantizeReply& band : bands) {
    total.copy_in_seconds += band.run.copy_in_seconds;
    total.kernel_seconds += band.run.kernel_seconds;
    total.copy_out_seconds += band.run.copy_out_seconds;
  }
  total.total_seconds = total.copy_in_seconds + total.kernel_seconds + total.copy_out_seconds;
  total.wire_seconds = std::max(seconds - total.total_seconds, 0.0);
  return total;
}

}  // namespace

bool IsWorthBands(const Tensor& source, const QuantizeOptions& options) {
  if (source.rank() != 2 || source.size_bytes() < kMinBands * kBandBytes) return false;
  // The other schemes have a scale for the whole tensor, and other methods may weigh all rows.
  const std::string& scheme = options.scheme.name;
  return (scheme == "w4a16" || scheme == "w4a8" || scheme == "w8a8") && options.rule.empty() &&
         (options.method.empty() || options.method == "rtn") &&
         options.scheme.sparsity != Sparsity::kBlock;
}

absl::StatusOr<QuantizeReply> QuantizeInBands(const Tensor& source, int lanes,
                                              BandQuantizer quantize) {
  using Seconds = std::chrono::duration<double>;
  const auto start = std::chrono::steady_clock::now();
  const int64_t n = source.dim(0);
  const int64_t rows = std::max<int64_t>(kBandBytes / (source.size_bytes() / n), 1);
  std::vector<QuantizeReply> bands((n + rows - 1) / rows);
  std::atomic<size_t> next = 0;
  const auto work = [&](int lane) -> absl::Status {
    for (size_t i = 0; (i = next++) < bands.size();) {
      const auto first = static_cast<int64_t>(i) * rows;
      absl::StatusOr<QuantizeReply> band =
          quantize(source.Rows(first, std::min(rows, n - first)), lane);
      if (!band.ok()) {
        next = bands.size();
        return band.status();
      }
      bands[i] = *std::move(band);
    }
    return absl::OkStatus();
  };
  std::vector<std::future<absl::Status>> workers;
  for (int lane = 0; lane < std::min<int64_t>(lanes, std::ssize(bands)); ++lane) {
    workers.push_back(std::async(work, lane));
  }
  absl::Status status;
  for (std::future<absl::Status>& worker : workers) status.Update(worker.get());
  ABSL_RETURN_IF_ERROR(status);

  const auto arrived = std::chrono::steady_clock::now();
  std::vector<Quantized> blocks;
  blocks.reserve(bands.size());
  for (const QuantizeReply& band : bands) blocks.push_back(band.matrices.front());
  ABSL_ASSIGN_OR_RETURN(Quantized matrix, StackRows(blocks));
  RunInfo run = MergeRuns(bands, Seconds(arrived - start).count());
  run.client_seconds = Seconds(std::chrono::steady_clock::now() - arrived).count();
  return QuantizeReply{{std::move(matrix)}, {MergeLosses(bands)}, std::move(run)};
}

}  // namespace quantd::client
